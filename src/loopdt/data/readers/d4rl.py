"""What the name of a D4RL file says about it."""

import re
from typing import NamedTuple

from gymnasium.spaces import Box

from loopdt.data.readers.declared import Declared
from loopdt.data.readers.rows import Rows
from loopdt.data.readers.vocabulary import Role
from loopdt.specs.d4rl import BODIES, Body
from loopdt.specs.environment import Environment

_BODIES = {body.name.lower(): body for body in BODIES.values()}
_NAME = re.compile(
    rf"({'|'.join(_BODIES)})[-_]"
    r"(random|medium|expert|medium[-_]expert|(?:medium|full)[-_]replay)[-_]v2\b",
    re.IGNORECASE,
)


class Name(NamedTuple):
    body: Body
    kind: str

    def __str__(self) -> str:
        return f"{self.body.name.lower()}-{self.kind}-v2"

    @property
    def file(self) -> str:
        return f"{self.body.name.lower()}_{self.kind.replace('-', '_')}-v2.hdf5"


def parse_name(text: str) -> Name | None:
    """The data set, if `text` is its name and nothing more."""
    named = _NAME.fullmatch(text)
    return Name(_BODIES[named[1].lower()], named[2].lower().replace("_", "-")) if named else None


def recognize(file_name: str, rows: Rows) -> Declared | None:
    """The environment and its actions, if both the file's name and its shapes are D4RL's."""
    if named := _NAME.match(file_name):
        body = _BODIES[named[1].lower()]
        shapes = rows.layout.shape, rows.arrays[Role.ACTION].shape[1:]
        if shapes == ((body.observation_size,), (body.action_size,)):
            return Declared(environment=Environment(body.env), action_space=Box(-1, 1, shapes[1]))
    return None
