"""Answers questions about the handbook: python examples/handbook/assistant.py "Can I take tools home?" ..."""

import json
import sys
from pathlib import Path

import draftwood

HERE = Path(__file__).parent


def main(questions: list[str]) -> None:
    system = {"role": "system", "content": (HERE / "system.md").read_text()}
    schema = (HERE / "schema.json").read_text()
    with draftwood.Engine() as engine:
        for question in questions:
            messages = [system, {"role": "user", "content": question}]
            result = engine.chat(messages, json_schema=schema, temperature=0, max_tokens=128)
            if result.finish_reason != "stop":  # Only a finished answer is sure to fit the schema.
                print(f"{question}\n  The answer was cut off: {result.text}")
                continue
            reply = json.loads(result.text)
            print(f"{question}\n  {reply['answer']} ({reply['policy']}, {', '.join(reply['sections'])})")


if __name__ == "__main__":
    main(sys.argv[1:] or ["Can I take tools home?", "What is the pay for overtime?"])
