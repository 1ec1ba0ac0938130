"""Checks that the teacher can read the student's tokens, before any weights are loaded."""

import logging

from etude.errors import ConfigError
from etude.gateway.chat.tokenizer import ChatTokenizer, read_tokenizer
from etude.sampler.remote.teacher import RemoteTeacher

logger = logging.getLogger(__name__)


def check_local_vocabulary(student: ChatTokenizer, path: str, trust_remote_code: bool) -> None:
    """The teacher may have further tokens. Blocks, and may download."""
    teacher = read_tokenizer(path, "teacher.path", trust_remote_code=trust_remote_code)
    ours = student.tokens_by_id()
    theirs = {token: text for text, token in teacher.get_vocab().items()}
    if (
        token := min((token for token in ours if ours[token] != theirs.get(token)), default=None)
    ) is not None:
        raise _other_vocabulary(path, student, token, ours[token], theirs.get(token, ""))
    if (end := ours[student.end_id]) != teacher.eos_token and end not in str(teacher.chat_template):
        logger.warning(
            "The teacher %s does not end its turns with %s, so it may teach the student never to stop. "
            "Choose one that was trained with the student's chat template.",
            *(path, end),
        )


async def check_served_vocabulary(student: ChatTokenizer, teacher: RemoteTeacher) -> None:
    if found := await teacher.find_other_token(student.decode_all, student.size):
        token, text = found
        raise _other_vocabulary(teacher.name, student, token, student.decode_all([token]), text)


def _other_vocabulary(
    teacher: str, student: ChatTokenizer, token: int, ours: str, theirs: str
) -> ConfigError:
    return ConfigError(
        f"The teacher {teacher} has another vocabulary than {student.name}: token {token} is {ours!r} for "
        f"the student and {repr(theirs) if theirs else 'missing'} for the teacher. Choose a teacher of the "
        "same family, or record its episodes with `etude eval --episodes` and give those to [warm_start]."
    )
