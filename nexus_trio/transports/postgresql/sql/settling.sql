-- Each of these is given messages with their leases. It leaves alone those that are no longer
-- under that lease, and returns their positions, counted from 1.
--
-- Ids are joined with BETWEEN. For an equality, a planner that last saw the table empty would read
-- all of it, whatever its settings.

CREATE FUNCTION @schema@nexus_lost(_count integer, _kept bigint[]) RETURNS bigint[]
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF cardinality(_kept) = _count THEN
        RETURN '{}';
    END IF;
    RETURN ARRAY(SELECT generate_series(1, _count) EXCEPT SELECT unnest(_kept) ORDER BY 1);
END $$;

-- Most messages come in runs of ids, which need one look-up each. This one is given such runs, each
-- with its lease and the position of its first message.
CREATE FUNCTION @schema@nexus_ack(
    _queue text, _firsts bigint[], _lasts bigint[], _leases bigint[], _positions bigint[]
) RETURNS bigint[]
LANGUAGE plpgsql @path@ @plans@ AS $$
DECLARE
    runs integer := cardinality(_firsts);
    kept bigint[];
    lanes bytea[];
    floors bigint[];
BEGIN
    PERFORM nexus_lock(_queue);
    PERFORM set_config('nexus_trio.acking', 'on', true);  -- see nexus_deleted_by_hand
    WITH gone AS (
        DELETE FROM nexus_messages AS m
        USING unnest(_firsts, _lasts, _leases, _positions) AS run (first, last, lease, n)
        WHERE m.id BETWEEN first AND last AND m.lease = run.lease
        RETURNING n + id - first AS n, lane, floor
    )
    SELECT array_agg(n), array_agg(lane) FILTER (WHERE lane IS NOT NULL),
        array_agg(floor) FILTER (WHERE lane IS NOT NULL)
    INTO kept, lanes, floors FROM gone;
    IF lanes IS NOT NULL THEN
        PERFORM nexus_advance_lanes(lanes, floors, 'next');
    END IF;
    RETURN nexus_lost((_positions[runs] + _lasts[runs] - _firsts[runs])::int, kept);
END $$;

-- `_failures` has [attempts, error, traceback] for each message, with the texts in base64.
CREATE FUNCTION @schema@nexus_park(_queue text, _ids bigint[], _leases bigint[], _failures jsonb)
RETURNS bigint[]
LANGUAGE plpgsql @path@ @plans@ AS $$
BEGIN
    PERFORM nexus_lock(_queue);
    INSERT INTO nexus_failed (
        id, failed_at, sent_at, size, attempts, queue, type, message_id, error, traceback,
        key, headers, body
    )
    SELECT m.id, now(), sent_at, size, (failure ->> 0)::int, queue, type, message_id,
        decode(failure ->> 1, 'base64'), decode(failure ->> 2, 'base64'), key, headers, body
    FROM ROWS FROM (unnest(_ids), unnest(_leases), jsonb_array_elements(_failures))
        AS given (id, lease, failure)
    JOIN nexus_messages AS m ON m.id BETWEEN given.id AND given.id AND m.lease = given.lease;
    RETURN nexus_ack(_queue, _ids, _ids, _leases, ARRAY(SELECT generate_subscripts(_ids, 1)));
END $$;

CREATE FUNCTION @schema@nexus_renew(_queue text, _ids bigint[], _leases bigint[], _seconds double precision)
RETURNS bigint[]
LANGUAGE plpgsql @path@ @plans@ AS $$
DECLARE
    kept bigint[];
    deadline timestamptz;
BEGIN
    PERFORM nexus_lock(_queue);
    deadline := clock_timestamp() + make_interval(secs => _seconds);
    WITH renewed AS (
        UPDATE nexus_messages AS m SET due = deadline
        FROM unnest(_ids, _leases) WITH ORDINALITY AS given (id, lease, n)
        WHERE m.id BETWEEN given.id AND given.id AND m.lease = given.lease RETURNING n
    )
    SELECT array_agg(n) INTO kept FROM renewed;
    RETURN nexus_lost(cardinality(_ids), kept);
END $$;

-- `_notes` has [attempts, crashes, delay, suspect, type] for each message. The last two may be null.
-- The messages stay 'leased', or become 'delayed' or 'returned'.
CREATE FUNCTION @schema@nexus_store(
    _queue text, _ids bigint[], _leases bigint[], _notes jsonb, _state @schema@nexus_state
) RETURNS bigint[]
LANGUAGE plpgsql @path@ @plans@ AS $$
DECLARE
    kept bigint[];
    ids bigint[];
BEGIN
    PERFORM nexus_lock(_queue);
    WITH noted AS MATERIALIZED (
        SELECT *, clock_timestamp() + make_interval(secs => (note ->> 2)::float8) AS retry_at
        FROM ROWS FROM (unnest(_ids), unnest(_leases), jsonb_array_elements(_notes))
            WITH ORDINALITY AS given (id, lease, note, n)
    ), stored AS (
        UPDATE nexus_messages AS m
        SET attempts = (note ->> 0)::int, crashes = (note ->> 1)::int,
            retry_at = CASE WHEN (note ->> 2)::float8 > 0 THEN noted.retry_at END,
            suspect = coalesce((note ->> 3)::boolean, suspect), type = coalesce(note ->> 4, type),
            state = CASE WHEN _state = 'delayed' THEN _state ELSE state END,
            due = CASE WHEN _state = 'delayed' THEN noted.retry_at ELSE due END,
            lease = CASE WHEN _state <> 'delayed' THEN m.lease END
        FROM noted WHERE m.id BETWEEN noted.id AND noted.id AND m.lease = noted.lease
        RETURNING n, m.id
    )
    SELECT array_agg(n), array_agg(id) INTO kept, ids FROM stored;
    IF _state = 'returned' THEN
        PERFORM nexus_free(ids, _state);
    END IF;
    RETURN nexus_lost(cardinality(_ids), kept);
END $$;

-- Hands back, as it is, whatever is still under one of these leases. None of them ends before the
-- Unix time `_from`, so the search passes over the dead rows of earlier ones.
CREATE FUNCTION @schema@nexus_end_leases(_queue text, _leases bigint[], _from double precision)
RETURNS void
LANGUAGE plpgsql @path@ @plans@ AS $$
BEGIN
    PERFORM nexus_lock(_queue);
    PERFORM nexus_free(ARRAY(
        SELECT id FROM nexus_messages WHERE queue = _queue AND state = 'leased'
            AND due >= to_timestamp(_from) AND lease = ANY (_leases)
    ), 'returned');
END $$;
