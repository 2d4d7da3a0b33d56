"""aiokafka's errors: the same classes, so either import catches them."""

from aiokafka.errors import *  # noqa: F403

# These are missing from its `__all__`.
from aiokafka.errors import ConcurrentTransactions as ConcurrentTransactions
from aiokafka.errors import CoordinatorLoadInProgressError as CoordinatorLoadInProgressError
from aiokafka.errors import CoordinatorNotAvailableError as CoordinatorNotAvailableError
from aiokafka.errors import DelegationTokenAuthDisabled as DelegationTokenAuthDisabled
from aiokafka.errors import DelegationTokenAuthorizationFailed as DelegationTokenAuthorizationFailed
from aiokafka.errors import DelegationTokenExpired as DelegationTokenExpired
from aiokafka.errors import DelegationTokenNotFound as DelegationTokenNotFound
from aiokafka.errors import DelegationTokenOwnerMismatch as DelegationTokenOwnerMismatch
from aiokafka.errors import DelegationTokenRequestNotAllowed as DelegationTokenRequestNotAllowed
from aiokafka.errors import DuplicateSequenceNumber as DuplicateSequenceNumber
from aiokafka.errors import FencedInstanceIdError as FencedInstanceIdError
from aiokafka.errors import FetchSessionIdNotFound as FetchSessionIdNotFound
from aiokafka.errors import GroupIdNotFound as GroupIdNotFound
from aiokafka.errors import IllegalOperation as IllegalOperation
from aiokafka.errors import InvalidFetchSessionEpoch as InvalidFetchSessionEpoch
from aiokafka.errors import InvalidMessageError as InvalidMessageError
from aiokafka.errors import InvalidPrincipalType as InvalidPrincipalType
from aiokafka.errors import InvalidProducerEpoch as InvalidProducerEpoch
from aiokafka.errors import InvalidProducerIdMapping as InvalidProducerIdMapping
from aiokafka.errors import InvalidTransactionTimeout as InvalidTransactionTimeout
from aiokafka.errors import InvalidTxnState as InvalidTxnState
from aiokafka.errors import KafkaConfigurationError as KafkaConfigurationError
from aiokafka.errors import KafkaStorageError as KafkaStorageError
from aiokafka.errors import ListenerNotFound as ListenerNotFound
from aiokafka.errors import LogDirNotFound as LogDirNotFound
from aiokafka.errors import MemberIdRequired as MemberIdRequired
from aiokafka.errors import MetadataEmptyBrokerList as MetadataEmptyBrokerList
from aiokafka.errors import NonEmptyGroup as NonEmptyGroup
from aiokafka.errors import NotCoordinatorError as NotCoordinatorError
from aiokafka.errors import OperationNotAttempted as OperationNotAttempted
from aiokafka.errors import OutOfOrderSequenceNumber as OutOfOrderSequenceNumber
from aiokafka.errors import ProducerFenced as ProducerFenced
from aiokafka.errors import QuotaViolationError as QuotaViolationError
from aiokafka.errors import ReassignmentInProgress as ReassignmentInProgress
from aiokafka.errors import SaslAuthenticationFailed as SaslAuthenticationFailed
from aiokafka.errors import SecurityDisabled as SecurityDisabled
from aiokafka.errors import TransactionalIdAuthorizationFailed as TransactionalIdAuthorizationFailed
from aiokafka.errors import TransactionCoordinatorFenced as TransactionCoordinatorFenced
from aiokafka.errors import UnknownProducerId as UnknownProducerId
from aiokafka.errors import for_code as for_code
