-- What an operator asks of a queue. A null `_type` stands for all.

-- The planner's statistics lag behind a flood, so it would sort the queue and read it by the index.
-- If a queue has more rows than the table has pages, reading the whole table is quicker: `NOT IN`
-- matches no index. `IN` does, so a small queue beside a large one is quick to count. It keeps to one
-- core, and leaves the others to senders.
CREATE FUNCTION @schema@nexus_count_by_type(_queue text)
RETURNS TABLE (type text, ready bigint, delayed bigint, in_flight bigint, failed bigint)
LANGUAGE sql STABLE @path@ SET enable_sort = off SET jit = off
SET max_parallel_workers_per_gather = 0 AS $$
    WITH long_queue AS (
        SELECT FROM nexus_messages
        WHERE queue = _queue AND state IN ('new', 'next', 'behind', 'returned')
        ORDER BY state, place LIMIT 1
        OFFSET pg_relation_size('nexus_messages') / current_setting('block_size')::integer
    )
    SELECT type, sum(ready)::bigint, sum(delayed)::bigint, sum(in_flight)::bigint, sum(failed)::bigint
    FROM (
        SELECT type, count(*), 0, 0, 0 FROM nexus_messages WHERE EXISTS (TABLE long_queue)
            AND queue = _queue AND state NOT IN ('delayed', 'leased') GROUP BY type
        UNION ALL
        SELECT type, count(*), 0, 0, 0 FROM nexus_messages WHERE NOT EXISTS (TABLE long_queue)
            AND queue = _queue AND state IN ('new', 'next', 'behind', 'returned') GROUP BY type
        UNION ALL
        SELECT type, count(*) FILTER (WHERE due <= now()),
            count(*) FILTER (WHERE state = 'delayed' AND due > now()),
            count(*) FILTER (WHERE state = 'leased' AND due > now()), 0
        FROM nexus_messages WHERE queue = _queue AND state IN ('delayed', 'leased') GROUP BY type
        UNION ALL
        SELECT type, 0, 0, 0, count(*) FROM nexus_failed WHERE queue = _queue GROUP BY type
    ) AS counts (type, ready, delayed, in_flight, failed) GROUP BY type
$$;

-- The first ready messages of each state, and when each was sent or fell due.
CREATE FUNCTION @schema@nexus_first_ready(_queue text, _type text, _count bigint)
RETURNS TABLE (id bigint, since timestamptz)
LANGUAGE plpgsql STABLE @path@ @plans@ AS $$
DECLARE
    -- A row gets a new place whenever its state changes, so the oldest may not be the very first.
    reach bigint := greatest(_count, 100);
BEGIN
    RETURN QUERY
    -- A lease writes over `due`. It gives a floor to a message that has a lane.
    SELECT front.id, CASE WHEN state IN ('leased', 'returned') OR floor IS NOT NULL AND state <> 'delayed'
        THEN greatest(to_timestamp(sent_at), retry_at) ELSE due END
    FROM (
        SELECT m.* FROM unnest('{new,next,behind,returned}'::nexus_state[]) AS wanted, LATERAL (
            SELECT m.id, state, floor, sent_at, retry_at, due FROM nexus_messages AS m
            WHERE queue = _queue AND state = wanted AND state IN ('new', 'next', 'behind', 'returned')
                AND (_type IS NULL OR type = _type)
            ORDER BY place LIMIT reach
        ) AS m
        UNION ALL
        SELECT m.* FROM unnest('{delayed,leased}'::nexus_state[]) AS wanted, LATERAL (
            SELECT m.id, state, floor, sent_at, retry_at, due FROM nexus_messages AS m
            WHERE queue = _queue AND state = wanted AND state IN ('delayed', 'leased')
                AND due <= now() AND (_type IS NULL OR type = _type)
            ORDER BY due LIMIT reach
        ) AS m
    ) AS front
    ORDER BY 2, 1 LIMIT _count;
END $$;

-- `_state` is 'ready', 'in-flight' or 'delayed'. Being STABLE, it sees the queue at one moment.
CREATE FUNCTION @schema@nexus_peek(_queue text, _state text, _type text, _limit bigint, _max_bytes bigint)
RETURNS TABLE (
    message_id text, type text, sent_at double precision, due double precision, attempts integer,
    key bytea, body bytea
)
LANGUAGE plpgsql STABLE @path@ @plans@ AS $$
#variable_conflict use_column
DECLARE
    ids bigint[];
BEGIN
    IF _state = 'ready' THEN
        ids := ARRAY(SELECT id FROM nexus_first_ready(_queue, _type, _limit));
    ELSIF _state = 'delayed' THEN
        ids := ARRAY(
            SELECT id FROM nexus_messages WHERE queue = _queue AND state = 'delayed' AND due > now()
                AND (_type IS NULL OR type = _type) ORDER BY due, id LIMIT _limit
        );
    ELSE
        ids := ARRAY(
            SELECT id FROM nexus_messages WHERE queue = _queue AND state = 'leased' AND due > now()
                AND (_type IS NULL OR type = _type) ORDER BY sent_at, id LIMIT _limit
        );
    END IF;
    RETURN QUERY
    SELECT message_id, type, sent_at, date_part('epoch', due), attempts, key, body FROM (
        SELECT m.*, n, sum(octet_length(body))
            OVER (ORDER BY n ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
        FROM unnest(ids) WITH ORDINALITY AS found (id, n)
        JOIN nexus_messages AS m ON m.id BETWEEN found.id AND found.id  -- as in settling.sql
    ) AS listed WHERE coalesce(before, 0) < _max_bytes ORDER BY n;
END $$;

-- One step of a purge, from the id `_start` down. `following` is where the next one starts, if any.
-- Going from the back, it offers no message of a key to the workers just before deleting it.
CREATE FUNCTION @schema@nexus_purge(
    _queue text, _type text, _start bigint, OUT deleted bigint, OUT following bigint
)
LANGUAGE plpgsql @path@ @plans@ AS $$
DECLARE
    ids bigint[];
    lanes bytea[];
    floors bigint[];
BEGIN
    SELECT array_agg(id) FILTER (WHERE is_chosen), min(id) - 1 INTO ids, following FROM (
        SELECT id, is_chosen, sum(size) FILTER (WHERE is_chosen)
            OVER (ORDER BY id DESC ROWS BETWEEN UNBOUNDED PRECEDING AND 1 PRECEDING) AS before
        FROM (
            SELECT id, size, queue = _queue AND (_type IS NULL OR type = _type) AS is_chosen
            FROM nexus_messages WHERE id <= _start ORDER BY id DESC LIMIT 2000
        ) AS slice
    ) AS sums WHERE coalesce(before, 0) < 16 * 1024 * 1024;
    deleted := 0;
    IF ids IS NULL THEN
        RETURN;
    END IF;
    PERFORM nexus_lock(_queue);
    PERFORM set_config('nexus_trio.acking', 'on', true);  -- see nexus_deleted_by_hand
    WITH gone AS (
        DELETE FROM nexus_messages WHERE id = ANY (ids) AND (state <> 'leased' OR due <= now())
        RETURNING lane, coalesce(floor, turn) AS floor, lane IS NOT NULL AND state <> 'behind' AS may_lead
    )
    SELECT count(*), array_agg(lane) FILTER (WHERE may_lead), array_agg(floor) FILTER (WHERE may_lead)
    INTO deleted, lanes, floors FROM gone;
    IF lanes IS NOT NULL THEN
        PERFORM nexus_advance_lanes(lanes, floors, 'next');
    END IF;
END $$;
