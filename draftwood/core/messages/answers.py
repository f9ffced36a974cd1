"""From the controller to the drafter, which would not hear how an answer ends, nor of one while drafting is off."""

from draftwood.core.messages.base import Message

LEAD = 24  # The last tokens of a prompt, by which the start of its answer is found.


class Answer(Message, frozen=True):
    scope: int
    lead: tuple[int, ...]
    tokens: tuple[int, ...]


class ForgetAnswers(Message, frozen=True):
    pass
