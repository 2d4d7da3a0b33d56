"""The message-worker runtime for Trio."""

from ._util.backoff import Backoff
from ._util.errors import ConfigurationError, NexusError
from .actors.dead_letters import DeadLetters
from .actors.errors import AbandonedError, AskError, DeadlockError
from .actors.events import ActorFailed, ActorRestarted, ActorStarted, ActorStopped
from .actors.mailbox import EnqueueResult, Mailbox, Overflow
from .actors.ref import ActorRef
from .actors.snapshots import ActorStatistics, ActorTree
from .actors.supervision import Directive, Supervision
from .actors.system import ActorContext, ActorSystem, Behavior, open_actor_system
from .lifecycle.thresholds import LifecycleThresholds
from .lifecycle.watchdog import LifecycleWatchdog, MessagesProcessed, WorkerRecyclingTriggered
from .messenger.envelope import Delivery, Envelope, Outgoing, Tombstone, UnknownMessage
from .messenger.errors import (
    MessageError,
    PurgeError,
    TargetStoppedError,
    TransportError,
    UnknownTypeError,
)
from .messenger.events import (
    MessageConsumed,
    MessageDeadLettered,
    MessageParked,
    MessageRejected,
    MessageRetried,
)
from .messenger.failed import FailedMessage, FailedStore, Failure
from .messenger.pauses import Paused
from .messenger.queued import QueuedMessage
from .messenger.receiver.actor import ReceiverActor
from .messenger.receiver.config import AckPolicy, ReceiverActorConfig, UnroutablePolicy
from .messenger.receiver.group import ReceiverGroup, ReceiverStatistics
from .messenger.retry import RetryAfter, RetryPolicy, UnrecoverableError
from .messenger.routing import BackpressureCapable, MapMessageRouter, MessageRouter, Route
from .messenger.scans import PartialResultError
from .messenger.serializer import JsonSerializer, Serializer
from .messenger.state import SharedState, Swap
from .messenger.tracing import TraceContextStamp
from .messenger.transport import Abilities, Receiver, Transport, TransportStatistics
from .messenger.type_names import message_type
from .transports.memory import MemoryBroker
from .transports.opening import open_transport
from .worker.context import HandlerContext
from .worker.endpoint import Endpoint
from .worker.handle import WorkerHandle
from .worker.health import Health, HealthState
from .worker.metrics import Metric
from .worker.producer import AsyncProducer, Producer
from .worker.progress import RunningCall
from .worker.running import MemoryLimitError
from .worker.schedules import ScheduleStatus
from .worker.timeouts import HandlerTimeoutError
from .worker.transactions.once import AlreadyHandledError
from .worker.worker import Worker

__all__ = [
    "AbandonedError",
    "Abilities",
    "AckPolicy",
    "ActorContext",
    "ActorFailed",
    "ActorRef",
    "ActorRestarted",
    "ActorStarted",
    "ActorStatistics",
    "ActorStopped",
    "ActorSystem",
    "ActorTree",
    "AlreadyHandledError",
    "AskError",
    "AsyncProducer",
    "Backoff",
    "BackpressureCapable",
    "Behavior",
    "ConfigurationError",
    "DeadLetters",
    "DeadlockError",
    "Delivery",
    "Directive",
    "Endpoint",
    "EnqueueResult",
    "Envelope",
    "FailedMessage",
    "FailedStore",
    "Failure",
    "HandlerContext",
    "HandlerTimeoutError",
    "Health",
    "HealthState",
    "JsonSerializer",
    "LifecycleThresholds",
    "LifecycleWatchdog",
    "Mailbox",
    "MapMessageRouter",
    "MemoryBroker",
    "MemoryLimitError",
    "MessageConsumed",
    "MessageDeadLettered",
    "MessageError",
    "MessageParked",
    "MessageRejected",
    "MessageRetried",
    "MessageRouter",
    "MessagesProcessed",
    "Metric",
    "NexusError",
    "Outgoing",
    "Overflow",
    "PartialResultError",
    "Paused",
    "Producer",
    "PurgeError",
    "QueuedMessage",
    "Receiver",
    "ReceiverActor",
    "ReceiverActorConfig",
    "ReceiverGroup",
    "ReceiverStatistics",
    "RetryAfter",
    "RetryPolicy",
    "Route",
    "RunningCall",
    "ScheduleStatus",
    "Serializer",
    "SharedState",
    "Supervision",
    "Swap",
    "TargetStoppedError",
    "Tombstone",
    "TraceContextStamp",
    "Transport",
    "TransportError",
    "TransportStatistics",
    "UnknownMessage",
    "UnknownTypeError",
    "UnrecoverableError",
    "UnroutablePolicy",
    "Worker",
    "WorkerHandle",
    "WorkerRecyclingTriggered",
    "message_type",
    "open_actor_system",
    "open_transport",
]
