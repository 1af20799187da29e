"""Supplies the harnesses that a search starts from."""

from __future__ import annotations

from flashevolve.adapters.meta_harness.task import Task
from flashevolve.tasks.guards import count_tokens

_NO_MEMORY = """\
INSTRUCTION = {instruction!r}


class NoMemory(Harness):
    def predict(self, text):
        return self.call_llm(f"{{INSTRUCTION}}\\n\\nInput: {{text}}\\nAnswer:").strip()
"""

_FEW_SHOT = """\
INSTRUCTION = {instruction!r}
MAX_CHARACTERS = {characters}


class FewShot(Harness):
    def __init__(self, llm):
        super().__init__(llm)
        self.examples = ""

    def learn_from_batch(self, batch):
        for record in batch:
            example = f"Input: {{record['input']}}\\nAnswer: {{record['answer']}}\\n\\n"
            if example not in self.examples and len(self.examples + example) <= MAX_CHARACTERS:
                self.examples += example

    def predict(self, text):
        prompt = f"{{INSTRUCTION}}\\n\\n{{self.examples}}Input: {{text}}\\nAnswer:"
        return self.call_llm(prompt).strip()
"""

FRAME = "\n\nInput: \nAnswer:"
"""What the standard seeds put around the instruction and an input."""

_CHARACTERS, _COMPACT_CHARACTERS = 30_000, 800


def standard_seeds(instruction: str, task: Task, *, compact: bool) -> dict[str, str]:
    """Return the no-memory harness and, if the training rows have answers, the few-shot one."""
    examples = [task.shown(row) for row in task.train]
    characters = _COMPACT_CHARACTERS if compact else _CHARACTERS
    if task.max_prompt_tokens:
        room = task.max_prompt_tokens - count_tokens(instruction + FRAME) - 1
        texts = [f"{row['input']} {row['answer']}" for row in examples]
        characters = min(characters, int(room * min(len(x) / count_tokens(x) for x in texts)))
    no_memory, few_shot = _NO_MEMORY, _FEW_SHOT
    if task.is_template:  # the filled instruction holds the input already
        no_memory = no_memory.replace(r"\n\nInput: {{text}}\nAnswer:", "")
        few_shot = few_shot.replace(
            r"{{INSTRUCTION}}\n\n{{self.examples}}Input: {{text}}\nAnswer:",
            "{{self.examples}}{{INSTRUCTION}}",
        )
    seeds = {"no-memory": no_memory.format(instruction=instruction)}
    if any(row["answer"] for row in examples):
        seeds["few-shot"] = few_shot.format(instruction=instruction, characters=max(0, characters))
    return seeds
