"""A class's name is its tag on the wire, so renaming one would change the protocol unseen.

To rename a class, give it its old name as `tag=`. To change the tags, raise the protocol's
version: only that makes hosts of two releases refuse each other by naming both versions.
"""

from typing import get_args

from flodl_py._client.votes import Vote
from flodl_py._protocol.handshake import VERSION
from flodl_py._protocol.messages import AnyMessage

MESSAGES = {
    4: """
        Abort Add Added Admitted AskCheckpoint AskDrain AskHistory AskInvitation AskRuns AskStatus
        AskVote Attached Block Decided Deposit Directory Dismiss Done Drained Echo Enter Fetch
        Finish Greet Heartbeat Held Hello HistoryCopy HostHello Inquire Invited Join Lease Leased
        Leave Left Linked Located Missed Offer Offers Part Piece Probe Quit RankFailed Receipt
        Reduced Refused Replicate Replicated Rescued
        Result Retire Runs Seek Shelved SitOut Sound Sounded Start Status Stopped Vote Vouch Want
        Welcome
    """
}
VOTES = {4: "Beginning Ending Ready Sizes"}


def tags(kinds):
    return sorted(kind.__struct_config__.tag for kind in kinds)


def test_the_messages_have_the_tags_of_this_protocol_version():
    assert tags(get_args(AnyMessage)) == MESSAGES[VERSION].split()


def test_the_votes_have_the_tags_of_this_protocol_version():
    assert tags(Vote.__subclasses__()) == VOTES[VERSION].split()
