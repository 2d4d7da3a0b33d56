"""A message's whole life, from top to bottom. Only this changes a stage, and nothing here waits.

    admit -> WAITING -> READY -> OFFERED -> RUNNING -> ACKING, PARKING or RETURNING -> DONE

A retry leads back to WAITING, or through RETURNING to the broker. `rules/stages.py` has the rest.
"""

import itertools
import math
import time
from collections import deque
from collections.abc import Collection, Iterable, Sequence

import trio

from ..._util.errors import bare
from ..._util.wakeup import Wakeup
from ...actors.inbox import Inbox, Source
from ...actors.mailbox import EnqueueResult
from ...actors.reporting import Reporter
from ..envelope import Delivery
from ..errors import MixedBatchError, TargetStoppedError, UnknownTypeError
from ..failed import Failure
from ..pauses import Paused
from ..replies import encode_reply
from ..retry import root_cause
from .broker import Request
from .intake import Intake, Wiring
from .job import Job
from .reader import failure_to_read, total_size
from .rules.lanes import Lanes
from .rules.priority import Priority
from .rules.retries import SHORT_WAIT, Park, Split, after_failure
from .rules.stages import (
    ACKING,
    COUNTING,
    DONE,
    OFFERED,
    PARKING,
    READY,
    RETURNING,
    RUNNING,
    STANDING_BY,
    WAITING,
)
from .rules.suspects import Isolation, Verdict
from .rules.window import Pool, types_of

_ACCEPTED = EnqueueResult.ACCEPTED


class Scheduler(Source[Job]):
    """One for each group of receivers. It outlives their restarts."""

    def __init__(
        self, message_limit: int | None, failure_limit: int | None, *, flush_when_dry: bool
    ) -> None:
        self.intakes: dict[int, Intake] = {}
        self.lanes = Lanes[Job]()
        self.isolation = Isolation[Job]()
        self.priority = Priority()
        self.processed = self.failed_attempts = self.parked = 0
        #: When a message last came to an end, or the wait for one began.
        self.progressed_at = 0.0
        self.changed = Wakeup()
        #: Whether a batch stops waiting to fill as soon as the broker has no more.
        self.flush_when_dry = flush_when_dry
        self.has_seen_asks = False
        self._line: deque[Job] = deque()  # what is READY, in order
        self._message_limit = message_limit
        self._failure_limit = failure_limit
        self._spent = 0  # of the message limit, confirmed by the broker or not
        self._numbers = itertools.count()
        self._ranked = self._traced = self._advancing = False
        self._now = trio.current_time

    def _move(self, job: Job, stage: int) -> None:
        """Every count of messages follows from this step.

        A call costs as much as the step, so those that every message takes are written out: in
        `_take_in`, `_advance`, `start`, `handled` and `_forget`.
        """
        counts = job.pool.counts
        counts[job.stage] -= 1
        counts[stage] += 1
        job.stage = stage
        if self._ranked:
            self.review_rank(self.intakes[job.intake_number])

    def _move_all(self, intake: Intake, jobs: Iterable[Job], stage: int) -> None:
        """The same for many, without a call for each message."""
        for job in jobs:
            counts = job.pool.counts
            counts[job.stage] -= 1
            counts[stage] += 1
            job.stage = stage
        self.review_rank(intake)

    def count(self, first: int, last: int | None = None) -> int:
        return sum([intake.count(first, last) for intake in self.intakes.values()])

    @property
    def budget(self) -> float:
        """How many more messages may start. One that must try again gives its share back."""
        if self._message_limit is None:
            return math.inf
        return self._message_limit - self._spent - self.count(OFFERED, RUNNING)

    # Receivers come and go

    def join(self, path: str, wiring: Wiring, reporter: Reporter, nursery: trio.Nursery) -> Intake:
        number = next(self._numbers)
        intake = self.intakes[number] = Intake(
            number, path, wiring, reporter, nursery, self._answered, self._leases_checked
        )
        self._now = trio.lowlevel.current_clock().current_time  # quicker than Trio's function
        if intake.rank is not None:
            self._ranked = True
            self.priority.add(intake.rank)
        self.review_rank(intake)
        return intake

    def close(self, intake: Intake) -> None:
        """Stop the intake, and hand back whatever no actor has started."""
        intake.closed = True
        self.hand_back(intake, intake.jobs)
        intake.targets.flush()
        intake.changed()
        intake.supply.look_again()

    def pause(self, intake: Intake, paused: Paused) -> None:
        """What an operator has paused goes back to the broker, or does so if its attempt fails."""
        keyed = types_of(intake.window.keyed)
        intake.paused = paused
        intake.withheld_types = (
            paused.types if keyed.isdisjoint(paused.types) else paused.types | keyed
        )
        jobs = [job for job in intake.jobs if job.stage <= RUNNING and intake.withholds(job)]
        for job in jobs:
            job.ensure_history().given_up = True
        self.hand_back(intake, jobs)
        intake.targets.flush()
        intake.changed()
        intake.supply.look_again()

    def leave(self, intake: Intake) -> None:
        """What the receiver could not settle must not hold the others up."""
        _drop_errors(intake.jobs)
        intake.packed = []
        self._forget(intake, list(intake.jobs))
        for adapter in intake.refusing:
            adapter.backlog.clear()
        del self.intakes[intake.number]
        self._moved_on()

    # 1. A fetched message is decoded and routed, and joins the lanes of its keys.

    def admit(
        self, intake: Intake, deliveries: Sequence[Delivery], unwanted: Collection[Pool]
    ) -> None:
        """Messages for the `unwanted` pools go back, and the broker then knows their type."""
        number, room = intake.number, intake.config.max_bytes_in_flight - intake.bytes
        jobs = [Job(self, number, delivery) for delivery in deliveries]
        intake.jobs.update(dict.fromkeys(jobs))
        intake.bytes += total_size(deliveries)
        self._take_in(intake, jobs, room, unwanted)

    def unpack_more(self, intake: Intake, unwanted: Collection[Pool]) -> None:
        """Go on with a fetch that had to stay packed, since it would have passed the byte cap."""
        room, jobs, intake.packed = intake.room_to_unpack, intake.packed, []
        self._move_all(intake, jobs, DONE)
        for job in jobs:
            job.update_delivery(self._now())
        self._take_in(intake, jobs, room, unwanted)

    def _take_in(
        self, intake: Intake, jobs: list[Job], room: int, unwanted: Collection[Pool]
    ) -> None:
        intake.telemetry.refresh()
        self._traced |= intake.telemetry.tracer is not None
        self._note_idle_time()
        line, waiting = self._line, intake.count(WAITING)
        returns = jobs.copy() if intake.must_wait_for_returns else []
        read, errors, unpacked, has_asks = intake.reader.read(jobs, room)
        intake.bytes += unpacked
        self.has_seen_asks |= has_asks
        if intake.paused:  # they were on their way, or the broker did not know the type
            returns += filter(intake.withholds, read)
        for job in read:
            delivery = job.delivery
            if delivery.key is not None or job.route_key is not None:
                self._join_lanes(intake, job)
            if errors and job in errors:
                # Taken out, since its traceback leads back to the others.
                if not self._reject(intake, job, errors.pop(job), delivery.delay):
                    returns.append(job)
                continue
            if delivery.suspect or delivery.attempts or delivery.delay or delivery.crashes:
                if not self._take_up_history(intake, job):
                    returns.append(job)
            elif job.blockers:
                self._move(job, WAITING)
            else:
                job.pool.counts[READY] += 1
                job.stage = READY
                line.append(job)
            if unwanted and job.pool in unwanted:
                returns.append(job)
        if intake.awaited and self._message_limit is not None:
            self._exempt_from_limit(intake, read)
        self._keep_packed(intake, jobs[len(read) :])
        self.hand_back(intake, intake.jobs if intake.closed or intake.fatal else returns)
        self._advance()
        if intake.count(WAITING) > waiting:
            for inbox in intake.targets.inboxes():
                inbox.wake_batch()  # they may be companions for it

    def _exempt_from_limit(self, intake: Intake, jobs: Iterable[Job]) -> None:
        """Those that a call waits for. Their askers may hold all that is left of the limit."""
        for job in jobs:
            if job.is_ask and job.delivery.message_id in intake.awaited:
                self._spent -= 1
                intake.reports.leave_one_out()
                if job.stage == READY:
                    self._line.remove(job)
                    self._line.appendleft(job)

    def _keep_packed(self, intake: Intake, jobs: list[Job]) -> None:
        for job in jobs:
            job.pool = intake.targets.unrouted
            delivery, history = job.delivery, job.ensure_history()
            history.crashes = delivery.crashes
            if delivery.delay:
                history.due = self._now() + delivery.delay
        intake.packed += jobs
        self._move_all(intake, jobs, WAITING)

    def _reject(self, intake: Intake, job: Job, error: Exception, due_in: float = 0) -> bool:
        """It is unroutable or undecodable. False if it should wait in the broker."""
        delivery = job.delivery
        if policy := intake.reader.retry_policy_for(job, error):
            delivery.attempts += not due_in
            if (wait := due_in or policy.wait_after(delivery.attempts)) is not None:
                if not due_in:
                    intake.telemetry.unreadable(job, error, wait)
                return self._wait_to_retry(intake, job, wait, longest=0)
        if isinstance(error, UnknownTypeError) and intake.targets.dead_letters is not None:
            job.destination, job.history = intake.targets.dead_letters, None
            self._line_up(job)
        else:
            intake.telemetry.unreadable(job, error, None)
            self._park(intake, job, failure_to_read(delivery, error))
        return True

    def _join_lanes(self, intake: Intake, job: Job) -> None:
        """The broker's key counts within its queue, and the route's key across the whole group."""
        if (key := job.delivery.key) is not None:
            job.keys = ((intake.number, key),)
        if job.route_key is not None:
            job.keys += ((None, job.route_key),)
        job.blockers += self.lanes.join(job)
        # Key order comes before rank, so a lower message at the front of the lane must run.
        if self._ranked and job.route_key is not None:
            first = self.lanes.first(job.keys[-1])
            if first.stage == STANDING_BY:
                del self.intakes[first.intake_number].standing_by[first]
                self._line_up(first)

    def _take_up_history(self, intake: Intake, job: Job) -> bool:
        """Go on where an earlier holder left off. False if it should wait in the broker."""
        delivery, history = job.delivery, job.ensure_history()
        if delivery.attempts:  # it is not batched, so that it cannot drag others down again
            job.max_batch = 1
        if delivery.delay > 0:
            delivery.suspect = False  # it was waiting when its holder died, not running
            return self._wait(intake, job, delivery.delay, 0 if intake.is_crowded else SHORT_WAIT)
        history.crashes = max(delivery.crashes, int(delivery.suspect))
        if history.crashes and intake.judge(job) is Verdict.RUN:
            self._count_ahead(intake, job)
        else:
            self._line_up(job)
        return True

    # 2. When nothing is left to wait for, it lines up, and is offered to its target.

    def _line_up(self, job: Job) -> None:
        self._move(job, WAITING if job.blockers else READY)
        if not job.blockers:
            first = self.isolation.active and self.isolation.has_turn(job)
            (self._line.appendleft if first else self._line.append)(job)

    def _unblock(self, job: Job) -> None:
        job.blockers -= 1
        if not job.blockers and job.stage == WAITING:
            self._line_up(job)

    def _advance(self) -> None:
        """Offer messages from the front of the line for as long as they may start."""
        if self._advancing:  # an offer led back here; the loop below will see what it added
            return
        self._advancing = True
        try:
            line, isolation, budget = self._line, self.isolation, self.budget
            held_back = isolation.active and self._give_turns()
            while line and (budget > 0 or (budget := self.budget) > 0):
                if held_back and not self._passes_isolation(line[0]):
                    break
                job = line.popleft()
                if self._ranked and self._is_outranked(job):
                    self._stand_by(job)
                elif job.history is not None and self._isolate(job):
                    held_back, budget = self._give_turns(), self.budget
                else:
                    budget -= 1
                    counts = job.pool.counts
                    counts[READY] -= 1
                    counts[OFFERED] += 1
                    job.stage = OFFERED
                    adapter = job.destination.adapter
                    if adapter.backlog:
                        adapter.backlog.append(job)
                    elif self._traced:
                        self._offer(job)
                    elif (result := adapter.offer(job)) is not _ACCEPTED:
                        self._refused(job, result)
            if budget <= 0 or held_back:
                for intake in self.intakes.values():
                    intake.targets.flush()
        finally:
            self._advancing = False

    def _offer(self, job: Job) -> bool:
        """False if the target has refused it for now."""
        self.intakes[job.intake_number].telemetry.open_span(job)
        result = job.destination.adapter.offer(job)
        return result is _ACCEPTED or self._refused(job, result)

    def _refused(self, job: Job, result: EnqueueResult) -> bool:
        """Keep it at the front of the target's backlog, unless the target is gone."""
        intake, adapter = self.intakes[job.intake_number], job.destination.adapter
        self._move(job, OFFERED)
        if adapter.inbox is not None:
            if not adapter.inbox.accepting:
                self._reroute(intake, job, adapter.inbox)
                return True
            adapter.inbox.call_when_room(intake.timer.set)
        intake.telemetry.refused(job, result)
        adapter.backlog.appendleft(job)
        job.pool.refusing = True
        if adapter not in intake.refusing:
            intake.refusing[adapter] = None
            intake.timer.set_in(intake.config.poll_interval)
        return False

    def catch_up(self, intake: Intake) -> float:
        """Act on what time, a target or another receiver has changed. Returns when to come back."""
        self._note_idle_time()
        for adapter in list(intake.refusing):
            backlog = adapter.backlog
            while backlog and ((job := backlog.popleft()).stage != OFFERED or self._offer(job)):
                pass
        intake.refusing = {adapter: None for adapter in intake.refusing if adapter.backlog}
        for pool in intake.targets.pools:
            pool.refusing = any(adapter.backlog[0].pool is pool for adapter in intake.refusing)
        for job in intake.timetable.pop_due(self._now()):
            self._retry_is_due(intake, job)
        if intake.standing_by and not (
            self.priority.outranks(intake.rank) or intake.leases.in_doubt
        ):
            jobs, intake.standing_by = intake.standing_by, {}
            for job in jobs:
                self._line_up(job)
            intake.supply.look_again()  # only an empty fetch flushes the batch that they begin
        self._advance()
        intake.changed()
        # A target that has refused a message may never say that it has room again.
        poll = self._now() + intake.config.poll_interval if intake.refusing else math.inf
        return min(intake.timetable.next_due, self.isolation.changes_at, poll)

    def _retry_is_due(self, intake: Intake, job: Job) -> None:
        if job.is_routed:
            intake.window.retry_is_due(job.pool)
            self._unblock(job)
            return
        job.blockers -= 1
        try:  # this worker could not read it before, and is no newer now
            intake.targets.route(intake.reader.message_in(job.delivery), job.delivery)
        except Exception as error:
            if self._reject(intake, job, error):
                return
        self.hand_back(intake, [job])

    # A suspect takes a detour: it waits for its turn, and the broker counts its next crash.

    def _isolate(self, job: Job) -> bool:
        """False if it may start as it is."""
        history, intake = job.ensure_history(), self.intakes[job.intake_number]
        if not history.crashes or history.counted_ahead:
            return False
        verdict = intake.judge(job)
        if verdict is Verdict.PARK:
            reason = "the process died again and again while handling this message"
            job.delivery.attempts = max(
                job.delivery.attempts, job.destination.retry.max_retries + 1
            )
            intake.telemetry.killed_the_process(job, reason)
            self._park(intake, job, Failure(job.delivery, reason))
        elif verdict is Verdict.RUN:
            self._count_ahead(intake, job)
        else:
            if not self.isolation.active:
                intake.telemetry.isolating(job)
            self.isolation.add(job, verdict)
            job.max_batch = 1
            job.blockers += 1
            self._move(job, WAITING)
            intake.changed()
        return True

    def _give_turns(self) -> bool:
        """Returns whether other messages must wait."""
        isolation, changes_at = self.isolation, self.isolation.changes_at
        others_running = self.count(OFFERED, RUNNING) > 0
        for job in isolation.next_turns(self._now(), others_running=others_running):
            job.blockers -= 1
            if job is isolation.alone:
                self.intakes[job.intake_number].telemetry.runs_alone(job)
            self._count_ahead(self.intakes[job.intake_number], job)
        if isolation.changes_at != changes_at:
            for intake in self.intakes.values():
                intake.timer.set()
        if isolation.holds_others_back and self.priority.awaited:
            in_order = sorted(self._line, key=self._passes_isolation, reverse=True)
            self._line.clear()
            self._line.extend(in_order)
        return isolation.holds_others_back

    def _passes_isolation(self, job: Job) -> bool:
        """A handler that a running call has asked goes on, or that call could never end."""
        asked = self.intakes[job.intake_number].awaited.values()
        return self.isolation.has_turn(job) or not job.pool.types.isdisjoint(asked)

    def _count_ahead(self, intake: Intake, job: Job) -> None:
        job.ensure_history().counted_ahead = True
        self._move(job, COUNTING)
        intake.broker.submit(Request.COUNT_CRASH, job)

    # A message gives way to a receiver of a higher rank, even from a mailbox.

    def review_rank(self, intake: Intake) -> None:
        if intake.rank is not None:
            expects_more = intake.supply.expects_more and not intake.closed
            has_work = expects_more or intake.count(STANDING_BY, OFFERED) > 0
            if self.priority.update(intake, intake.rank, has_work=has_work):
                for each in self.intakes.values():
                    each.timer.set()
                    each.changed()

    def _is_outranked(self, job: Job) -> bool:
        rank = self.intakes[job.intake_number].rank
        if rank is None or not self.priority.outranks(rank) or job is self.isolation.alone:
            return False
        lane = () if job.route_key is None else self.lanes.from_back(job.keys[-1])
        ranks = (self.intakes[each.intake_number].rank for each in lane)
        return not any(other is not None and other < rank for other in ranks)

    def _stand_by(self, job: Job) -> None:
        intake = self.intakes[job.intake_number]
        intake.telemetry.close_span(job, "released")
        self._move(job, STANDING_BY)
        intake.standing_by[job] = None
        intake.changed()

    # 3. An actor takes it, if it is still ours.

    def start(self, item: Job) -> bool:
        if item.stage > RUNNING:  # it was handed back
            return False
        intake = self.intakes[item.intake_number]
        leases = intake.leases
        if item.delivery.recalled or (item.history is not None and item.must_return):
            self._move(item, WAITING)
            self.answer_recall(intake)
        elif self._now() >= leases.ends or time.time() >= leases.ends_by_wall:  # `in_doubt`
            self._stand_by(item)
            leases.renew_now()
        elif not self._ranked:
            counts = item.pool.counts
            counts[item.stage] -= 1
            counts[RUNNING] += 1
            item.stage = RUNNING
            return True
        elif item.stage == OFFERED and self._is_outranked(item):
            self._stand_by(item)
        else:
            self._move(item, RUNNING)
            return True
        self._advance()  # its share of the message limit is free again
        return False

    def may_begin(self, item: Job) -> bool:
        intake = self.intakes.get(item.intake_number)
        if intake is None or intake.closed or item.stage != RUNNING or item.must_return:
            return False
        return not intake.leases.in_doubt

    def may_follow(self, item: Job) -> bool:
        """What is taken ahead counts as running, so it neither gives way nor holds others back."""
        intake = self.intakes.get(item.intake_number) if self._ranked else None
        if intake is not None and self.priority.is_at_stake(intake.rank):
            return False
        return item.max_batch is None

    def put_back(self, item: Job) -> bool:
        if item.stage == RUNNING:
            self._move(item, OFFERED)
            if (intake := self.intakes[item.intake_number]).closed or item.must_return:
                self.hand_back(intake, [item])
        return item.stage == OFFERED

    def companions(self, item: Job, room: int) -> list[Job]:
        """The messages right behind `item` on its keys may share its batch."""
        if not item.keys or item.blockers or self.isolation.holds_others_back:
            return []
        intake = self.intakes[item.intake_number]
        behind = itertools.dropwhile(
            lambda job: job.stage == RUNNING, self.lanes.in_step(item.keys)
        )
        fitting = itertools.takewhile(lambda job: job.can_follow(item), behind)
        found = list(itertools.islice(fitting, int(min(room, self.budget))))
        for job in found:
            self._move(job, RUNNING)
            intake.telemetry.open_span(job)
        if found and self.budget <= 0:
            self._advance()  # which flushes
        return found

    def forwarded(self, item: Job, to: Inbox) -> bool:
        if item.stage > RUNNING:
            return False
        if item.blockers:  # only sharing a batch kept it behind the one before it
            self._try_again(item, "released")
            return False
        self.intakes[item.intake_number].targets.follow(item.pool, to)
        return True

    # 4. The attempt ends.

    def reply(self, item: Job, value: object) -> bool:
        if item.is_ask and item.stage <= RUNNING:
            limit = self.intakes[item.intake_number].broker.receiver.max_message_size
            item.reply = encode_reply(value, limit)
        return item.is_ask

    def handled(self, item: Job) -> None:
        if item.stage > RUNNING:  # its receiver has ended
            return
        intake = self.intakes[item.intake_number]
        counts = item.pool.counts
        counts[item.stage] -= 1
        counts[ACKING] += 1
        item.stage = ACKING
        if item.pool is intake.targets.unrouted:
            intake.telemetry.close_span(item, "dead_lettered")
        else:
            self._spent += 1
            if item.span is not None:
                intake.telemetry.close_span(item, "acked")
        intake.broker.acks.put(item)
        if item.keys:
            self._leave_lanes(item)
        if self._line or self.isolation.active:
            self._advance()
        if intake.closed:
            intake.changed()

    def failed(self, item: Job, error: BaseException, in_hand: int) -> None:
        if item.stage > RUNNING:
            return
        intake, delivery, history = (
            self.intakes[item.intake_number],
            item.delivery,
            item.ensure_history(),
        )
        outcome = after_failure(
            error := bare(error), delivery.attempts, in_hand, item.destination.retry
        )
        history.has_failed |= not isinstance(root_cause(error), MixedBatchError)
        if isinstance(outcome, Split):
            item.max_batch = outcome.size
            self._try_again(item, "retried")
            return
        # It came to an end, so it did not kill the process.
        history.crashes, history.counted_ahead, history.stuck = 0, False, False
        delivery.suspect = False
        uses_attempt = isinstance(outcome, Park) or outcome.uses_attempt
        if uses_attempt:
            delivery.attempts += 1
            item.max_batch = 1
            intake.telemetry.attempt_failed(item, error, getattr(outcome, "seconds", None))
        if isinstance(outcome, Park):
            history.error = error
            self._park(intake, item, Failure.from_error(delivery, error))
        else:
            intake.telemetry.retried(item, error, outcome.seconds)
            wait = outcome.seconds if uses_attempt else outcome.seconds or history.next_pause()
            item.pool.finished += 1
            intake.window.measure(self._now())
            if not self._wait_to_retry(intake, item, wait):
                self.hand_back(intake, [item])
        if uses_attempt:
            intake.reports.attempt_failed()
            self.failed_attempts += 1
            if self.failed_attempts == self._failure_limit:
                for each in self.intakes.values():
                    self.close(each)
        self._moved_on()

    def unfinished(self, item: Job) -> None:
        if item.stage <= RUNNING:
            closed = self.intakes[item.intake_number].closed
            self._try_again(item, "released", 0 if closed else item.ensure_history().next_pause())

    def undelivered(self, item: Job, at: Inbox) -> None:
        if item.stage > RUNNING:
            return
        if item.ensure_history().turned_away_by is at:
            self._give_up(self.intakes[item.intake_number], item, at)
        else:  # the second try may be routed or forwarded elsewhere
            item.ensure_history().turned_away_by = at
            self._try_again(item, "released")

    def record_stuck(self, job: Job) -> None:
        """The process will be ended for its handler, so count the attempt while we can."""
        if job.stage == RUNNING:
            job.ensure_history().stuck = True
            self.intakes[job.intake_number].broker.submit(Request.STORE, job)

    def _try_again(self, job: Job, outcome: str, pause: float = 0) -> None:
        """Offer it again with no attempt used."""
        intake = self.intakes[job.intake_number]
        intake.telemetry.close_span(job, outcome)
        if not self._wait(intake, job, pause, longest=math.inf):
            self.hand_back(intake, [job])
        elif self.isolation.has_turn(job):  # the process lived, so put its true count back
            job.ensure_history().counted_ahead = False
            intake.broker.submit(Request.STORE, job)
        self.progressed_at = self._now()
        intake.changed()

    def _wait_to_retry(
        self, intake: Intake, job: Job, seconds: float, longest: float = SHORT_WAIT
    ) -> bool:
        if stays := self._wait(intake, job, seconds, 0 if intake.is_crowded else longest):
            intake.broker.submit(Request.STORE, job)
        return stays

    def _wait(self, intake: Intake, job: Job, seconds: float, longest: float) -> bool:
        """Have it wait here. False if the broker should keep it: above all, past `longest`."""
        due = job.ensure_history().due = self._now() + seconds
        has_run = job.stage == RUNNING
        self._move(job, WAITING)
        if intake.closed or job.must_return:
            return False
        if seconds > longest and intake.can_defer(job):
            # Its followers go with it, and the broker would not keep them in a route's order.
            followers = self._with_followers(intake, [job]) if intake.targets.has_route_keys else ()
            if all(each.route_key is None for each in followers):
                return False
        if has_run:  # the attempt may have changed the message
            try:
                job.message = intake.reader.message_in(job.delivery)
            except Exception:
                return False  # its next fetch reports that
        job.blockers += 1
        intake.timetable.add(job, due)
        intake.timer.set_in(seconds)
        return True

    def _reroute(self, intake: Intake, job: Job, stopped: Inbox) -> None:
        """Its actor has stopped for good. The router may have another by now."""
        try:
            destination = intake.targets.route(job.message, job.delivery)
        except UnknownTypeError:
            destination = job.destination
        except Exception as error:
            self.failed(job, error, 1)
            return
        inbox = destination.adapter.inbox
        if inbox is None or inbox.accepting:
            job.destination = destination
            self._try_again(job, "released")
        else:
            self._give_up(intake, job, stopped)

    def _give_up(self, intake: Intake, job: Job, stopped: Inbox) -> None:
        intake.telemetry.refused(job, EnqueueResult.DROPPED)
        self._move(job, WAITING)
        self.hand_back(intake, intake.jobs)
        if intake.path.startswith(stopped.path + "/"):
            self.close(intake)  # the target is our own ancestor, so we are about to be stopped too
        elif not intake.closed:
            intake.fail(
                TargetStoppedError(
                    f"{intake.path} has messages for {stopped.path}, which has stopped for good; "
                    "they were handed back to the broker"
                )
            )

    # 5. It goes to the failed store, or back to the broker, unless it is acked.

    def _park(self, intake: Intake, job: Job, failure: Failure) -> None:
        """Its lanes stay blocked until the copy is safe."""
        job.ensure_history().failure = failure
        self._spent += job.pool is not intake.targets.unrouted
        self._move(job, PARKING)
        intake.broker.submit(Request.PARK, job)

    def answer_recall(self, intake: Intake) -> None:
        self.hand_back(intake, [job for job in intake.jobs if job.must_return])
        intake.targets.flush()

    def _leases_checked(self, intake: Intake, lost: list[Job]) -> None:
        lost = [job for job in lost if job.stage <= RUNNING and not job.must_return]
        for job in lost:
            job.ensure_history().given_up = True
        if lost:
            intake.telemetry.leases_lost(len(lost))
            self.hand_back(intake, lost)
        if intake.standing_by:
            intake.timer.set()

    def hand_back_surplus(self, intake: Intake, jobs: list[Job]) -> None:
        """A retry that is due waits a moment more, which puts it behind the broker's backlog."""
        for job in jobs:
            if job.has_waited and (history := job.ensure_history()).due <= self._now():
                history.due = self._now() + 0.01
        self.hand_back(intake, jobs)

    def hand_back(self, intake: Intake, jobs: Iterable[Job]) -> None:
        """Return those that have not started, and all that would else overtake them on a key."""
        returned = self._with_followers(intake, [job for job in jobs if job.stage < RUNNING])
        if not returned:
            return
        if intake.packed and any(job.keys or not job.is_decoded for job in returned):
            # They came last, and may be followers too.
            returned, intake.packed = list(dict.fromkeys(returned + intake.packed)), []
        for job in returned:
            if job.stage == RUNNING:  # it shares a batch, and goes back later if that fails
                job.ensure_history().given_up = True
        returned = [job for job in returned if job.stage < RUNNING]
        stages, now = {job.stage for job in returned}, self._now()
        self._move_all(intake, returned, RETURNING)  # first, so that none is unblocked on the way
        for job in returned:
            self._leave_lanes(job)
            intake.telemetry.close_span(job, "released")
            intake.standing_by.pop(job, None)
            waits = job.history is not None and job.history.due > now
            if job.history is not None:
                intake.timetable.discard(job)
                self.isolation.remove(job)
            intake.broker.submit(
                Request.DEFER if waits and intake.can_defer(job) else Request.RELEASE, job
            )
        if READY in stages:
            still_ready = [job for job in self._line if job.stage == READY]
            self._line.clear()
            self._line.extend(still_ready)
        if OFFERED in stages:
            for inbox in intake.targets.inboxes():
                inbox.withdraw(lambda item: isinstance(item, Job) and item.stage > RUNNING)
        if stages - {WAITING} or self._line:
            intake.timer.set()  # this may be the middle of another message's step
        intake.changed()

    def _with_followers(self, intake: Intake, jobs: list[Job]) -> list[Job]:
        number = intake.number
        return self.lanes.with_followers(
            jobs, lambda each: each.intake_number == number and each.stage <= RUNNING
        )

    def _leave_lanes(self, job: Job) -> None:
        successors, job.keys = self.lanes.leave(job), ()
        for successor in successors:
            self._unblock(successor)

    # 6. The broker answers.

    def _answered(
        self, intake: Intake, request: Request, jobs: list[Job], lost: Sequence[Delivery]
    ) -> None:
        if request is Request.COUNT_CRASH:
            for job in jobs:
                if job.stage == COUNTING:
                    self._line_up(job)
        elif request is Request.STORE:
            for job in jobs:
                if self.isolation.has_turn(job) and not job.ensure_history().counted_ahead:
                    self.isolation.end_turn(job)
        else:
            finished = request is Request.ACK or request is Request.PARK
            before = intake.targets.unrouted.finished
            self._forget(intake, jobs, finished=finished)
            unrouted = intake.targets.unrouted.finished - before
            self.processed += len(jobs) - unrouted if finished else 0
            intake.window.measure(self._now())
            self.parked += intake.report_settled(request, jobs, lost, unrouted)
            if request is not Request.ACK:
                _drop_errors(jobs)
        if not intake.jobs:
            intake.supply.holds_nothing()
        # A successor may now begin a batch, which only another empty fetch would flush.
        if self.flush_when_dry or (intake.supply.outdated and not intake.jobs):
            intake.supply.look_again()
        self._moved_on()

    def _forget(self, intake: Intake, jobs: list[Job], *, finished: bool = False) -> None:
        held, size, keyed, in_lanes = intake.jobs, 0, False, []
        for job in jobs:
            del held[job]
            pool = job.pool
            pool.counts[job.stage] -= 1
            job.stage = DONE
            pool.finished += finished
            size += (delivery := job.delivery).size
            if delivery.key is not None:  # the broker may have kept its successor from us
                keyed = True
            if job.keys:
                in_lanes.append(job)
        intake.bytes -= size
        for job in in_lanes:  # only now, so that none of them is unblocked on the way
            self._leave_lanes(job)
        self.review_rank(intake)
        if keyed:
            intake.supply.may_have_more()
        if self.isolation.active:
            for job in jobs:
                self.isolation.end_turn(job)

    def _moved_on(self) -> None:
        """A message has come to an end, so others may start, and there may be room to fetch."""
        self._advance()
        self.progressed_at = self._now()
        for intake in self.intakes.values():
            intake.changed()
        self.changed.set()

    def _note_idle_time(self) -> None:
        if not self.count(OFFERED, RUNNING):
            self.progressed_at = self._now()


def _drop_errors(jobs: Iterable[Job]) -> None:
    """An error's traceback may lead back to its job, and the collector cannot see that cycle."""
    for job in jobs:
        if job.history is not None:
            job.history.error = None
