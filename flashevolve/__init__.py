"""Asynchronous evolution of prompts and other text artifacts."""
