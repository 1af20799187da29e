"""Evolves the skill in `project/` with no key: python examples/agent/demo.py [more flags]

The model is simulated. As the agent's model it obeys the rules in its prompt, and as the reflection
model it copies rules out of the feedback. So this shows the machinery, and not what a model learns.
"""

import json
import os
import re
import shlex
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from flashevolve.cli import main

RULE = re.compile(r"If an order is ([\w ]+), answer (\w+)\.")


def act(messages: list[dict[str, str]]) -> dict[str, Any]:
    if messages[-1]["role"] != "tool":
        order = json.dumps({"order": int(re.findall(r"\d+", messages[-1]["content"])[0])})
        function = {"name": "look_up_order", "arguments": order}
        return {
            "content": None,
            "tool_calls": [{"id": "1", "type": "function", "function": function}],
        }
    rules, found = RULE.findall(messages[0]["content"]), messages[-1]["content"]
    return {"content": next((answer for state, answer in rules if state in found), "refund")}


def reflect(request: str) -> dict[str, Any]:
    skill, cases = re.findall(r"```\n(.*?)\n```(.*)", request, re.DOTALL)[0]
    rules = dict.fromkeys(rule[0] for rule in RULE.finditer(cases) if rule[0] not in skill)
    return {"content": "\n".join(["```", skill.rstrip(), *(f"- {rule}" for rule in rules), "```"])}


class SimulatedModel(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        asked = json.loads(self.rfile.read(int(self.headers["content-length"])))
        messages = asked["messages"]
        said = act(messages) if "tools" in asked else reflect(messages[-1]["content"])
        usage = {"prompt_tokens": len(str(messages)) // 4, "completion_tokens": len(str(said)) // 4}
        choice = {"message": {"role": "assistant", **said}, "finish_reason": "stop"}
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps({"choices": [choice], "usage": usage}).encode())

    def log_message(self, *_: Any) -> None:
        pass


if __name__ == "__main__":
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(("127.0.0.1", 0), SimulatedModel)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    os.environ["OPENAI_BASE_URL"] = f"http://127.0.0.1:{server.server_port}/v1"
    os.environ.update(OPENAI_API_KEY="none", AGENT_MODEL="simulated")
    project = Path(__file__).with_name("project")
    command = [
        *("evolve", "refund-desk/SKILL.md", "--project", str(project)),
        *(
            "--run",
            f"{shlex.quote(sys.executable)} -S agent.py",
            "--tasks",
            str(project / "tasks.jsonl"),
        ),
        *("--reflection-model", "openai/simulated"),
    ]
    if not any(flag.startswith("--max-metric-calls") for flag in sys.argv):
        command += ["--max-metric-calls", "150"]
    sys.exit(main([*command, *sys.argv[1:]]))
