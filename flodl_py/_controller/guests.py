"""Serves the two connections of an invitation: `flodl invite`'s, and then `flodl accept`'s."""

import time

from flodl_py._base.logs import Logger
from flodl_py._base.salt import Salt
from flodl_py._net.connection import Connection
from flodl_py._protocol.control_messages import Invited
from flodl_py._protocol.invitation import Invitations, Verdict
from flodl_py._protocol.parsing import Parser, read


class GuestService:
    def __init__(self, salt: Salt, log: Logger) -> None:
        self._invitations = Invitations(salt, time.time)  # which goes on while a laptop sleeps
        self._log = log

    def invite(self, connection: Connection) -> Parser[None]:
        """For a peer that has proved the salt."""
        connection.send(Invited(self._invitations.issue()))
        yield from _hang_up(connection)

    def admit(self, connection: Connection) -> Parser[None]:
        verdict, peer = (yield from self._invitations.answer(connection.write)), connection.address
        if verdict is Verdict.GRANTED:
            self._log.info("invitation accepted", peer=str(peer))
        else:
            self._log.warning("invitation refused", peer=str(peer), code=verdict.name.lower())
        yield from _hang_up(connection)


def _hang_up(connection: Connection) -> Parser[None]:
    """Never returns, like every parser of a whole connection."""
    connection.close()
    while True:
        yield from read(1)
