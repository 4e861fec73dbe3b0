"""A class's name is its tag on the wire, so renaming one would change the protocol unseen.

To rename a class, give it its old name as `tag=`. To change the tags, raise the protocol's
version: only that makes hosts of two releases refuse each other by naming both versions.
"""

from flodl_py._client.votes import Vote
from flodl_py._protocol import frames
from flodl_py._protocol.handshake import VERSION

MESSAGES = {
    5: """
        Abort Add Added Admitted AskCheckpoint AskDrain AskHistory AskInvitation AskLastRound
        AskPlan AskRuns AskStatus AskVote Attached Block Commit Decided Deposit Direct Directory
        Dismiss Done Drained Echo Enter Expect Fetch Finish Greet Heartbeat Held Hello HistoryCopy
        HostHello Inquire Invited Join LastRound Lease Leased LeasedRounds Leave Left Linked Listen
        Located Missed Offer Offers Part PeerGone Piece Probe Quit RankFailed Receipt Reduced
        Refused Replicate Replicated Rescued Result Retire RoundLease Runs Seek Shelved SitOut Sound
        Sounded Start Status Stopped Taken Vote Vouch Want Welcome
    """
}
VOTES = {5: "Beginning Ending Ready Sizes"}


def tags(kinds):
    return sorted(kind.__struct_config__.tag for kind in kinds)


def test_the_messages_have_the_tags_of_this_protocol_version():
    assert tags(frames.MESSAGES) == MESSAGES[VERSION].split()


def test_the_votes_have_the_tags_of_this_protocol_version():
    assert tags(Vote.__subclasses__()) == VOTES[VERSION].split()
