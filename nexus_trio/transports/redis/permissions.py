"""What each kind of client needs of the server, checked before it does anything.

Redis never undoes a script, so one that is refused a command would stop half way.
"""

from collections.abc import Collection

from redis.exceptions import NoPermissionError

from ..._util.logs import Logger
from .connection import is_forbidden, is_unknown
from .link import Link
from .settings import Settings

logger = Logger("nexus_trio.transports")

# For each command, arguments with which it changes nothing. KEY is one that does not exist.
_BASICS = {"eval": "return 0", "evalsha": f"{'0' * 40} 0", "time": ""}
_GROUPS = {"exists": "KEY", "xinfo|groups": "KEY"}
_JOINING = {**_GROUPS, "xgroup|create": "KEY group 0"}
# Some services have no such commands to give, and a server without replicas does not need them.
_WAITING = {"info": "server", "wait": "0 1"}
_ADDING = {
    **_WAITING, "xadd": "KEY NOMKSTREAM * a b", "zrangebyscore": "KEY 0 0", "zrem": "KEY a",
}  # fmt: skip
_READING = {"xrange": "KEY - +", "xrevrange": "KEY + -"}
_SENDING = {**_BASICS, **_ADDING, "zadd": "KEY XX 0 a"}
_COUNTING = {
    **_BASICS, **_GROUPS, **_READING,
    "xlen": "KEY", "xpending": "KEY group", "zcard": "KEY", "zcount": "KEY 0 0",
    "hmget": "KEY a", "zrange": "KEY 0 0", "zrangebyscore": "KEY 0 0", "xinfo|stream": "KEY",
}  # fmt: skip
_REQUEUEING = {**_BASICS, **_ADDING, **_JOINING, **_READING, "xdel": "KEY 0"}
_CONSUMING = {
    **_SENDING, **_COUNTING, **_REQUEUEING,
    "xack": "KEY group 0", "xclaim": "KEY group me 0 0", "xgroup|delconsumer": "KEY group me",
    "xinfo|consumers": "KEY group", "xread": "STREAMS KEY 0", "xtrim": "KEY MINID 0",
    "xreadgroup": "GROUP group me STREAMS KEY >", "zmscore": "KEY a",
    "zrangebylex": "KEY - +", "zrevrangebylex": "KEY + -", "get": "KEY", "set": "KEY a XX",
    "hdel": "KEY a", "hlen": "KEY", "hrandfield": "KEY", "hset": "KEY a b c",
    "scard": "KEY", "smismember": "KEY a", "srandmember": "KEY",
    "sadd": "KEY a", "srem": "KEY a", "del": "KEY", "unlink": "KEY",  # the rest undo the first
}  # fmt: skip

SENDER, STATS, FAILED, WORKER = "sending", "counting messages", "the failed store", "a worker"
PURGE = "a purge"
READING_STATE, WRITING_STATE = "reading a reply or a pause", "a unique message or a pause"


class Permissions:
    def __init__(self, settings: Settings) -> None:
        joins = settings.auto_setup and settings.names_group
        self._needs = {
            SENDER: _SENDING | (_JOINING if joins else {}),
            STATS: _COUNTING,
            FAILED: _REQUEUEING,
            WORKER: _CONSUMING,
            PURGE: _CONSUMING,  # it keeps the index as a worker does
            READING_STATE: {**_BASICS, "get": "KEY"},
            WRITING_STATE: {
                **_BASICS,
                **_WAITING,
                "get": "KEY",
                "set": "KEY a XX",
                "zrem": "KEY a",
            },
        }
        #: Whether writes wait for replicas. A check turns it off if they cannot.
        self.may_wait = settings.wait_for_replicas
        self._settled = set() if self.may_wait else set(_WAITING)
        self._checked: set[str] = set()

    @property
    def may_send(self) -> bool:
        """False too while that has not been checked."""
        return SENDER in self._checked

    async def require(self, role: str, link: Link) -> None:
        """Raise an error that names all that is missing. It costs one round trip, once."""
        if role in self._checked:
            return
        if names := [name for name in self._needs[role] if name not in self._settled]:
            await self._check(role, names, link)
        self._settled.update(names)
        self._checked.add(role)

    async def _check(self, role: str, names: Collection[str], link: Link) -> None:
        key = f"{link.stream}__probe"
        probes = [
            [*name.split("|"), *(key if each == "KEY" else each for each in args.split())]
            for name, args in ((name, self._needs[role][name]) for name in names)
        ]
        replies = await link.exchange(*probes, *(("EVAL", "return", 1, k) for k in link.keys))
        by_name = dict(zip(names, replies, strict=False))
        optional = {name: by_name.pop(name) for name in _WAITING if name in by_name}
        if unknown := [name for name, reply in by_name.items() if is_unknown(reply)]:
            raise link.primary.error(
                f"it lacks commands of Redis 6.2 that {role} needs: {' '.join(unknown).upper()}"
            )
        missing = [f"+{name}" for name, reply in by_name.items() if is_forbidden(reply)]
        denied = [reply for reply in replies[len(names) :] if isinstance(reply, NoPermissionError)]
        if not all(map(is_forbidden, denied)):
            pattern = "".join(f"\\{c}" if c in "*?[]\\" else c for c in link.stream)
            missing += [f"~{pattern}", f"~{pattern}__*"]
        if missing:
            raise link.primary.error(
                f"the user lacks permissions that {role} needs: {' '.join(missing)}"
            )
        refused = [
            name for name, each in optional.items() if is_forbidden(each) or is_unknown(each)
        ]
        if refused and self.may_wait:
            self.may_wait = False
            logger.warning(
                "Redis refuses %s, so sends cannot wait for replicas, and a failover could lose "
                "the latest. Allow that, or set wait_for_replicas=false.",
                " and ".join(refused).upper(),
            )
