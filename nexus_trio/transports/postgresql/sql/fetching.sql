-- Goes through the first `_count` messages that are new or due, in the order in which they became
-- so. Those with a key join their lanes. Returns the ones that can be taken now.
CREATE FUNCTION @schema@nexus_admit(_queue text, _skip text[], _count integer, b @schema@nexus_bookmark)
RETURNS tid[]
LANGUAGE plpgsql @path@ @plans@ AS $$
DECLARE
    ids bigint[];
    rows tid[];
    joining tid[];
    retries bigint[];
BEGIN
    -- A transaction may have ended since the bookmark was made. That is asked in the very snapshot
    -- of the search, or its later messages could be seen without its earlier ones.
    WITH back_to AS (
        SELECT least(place, b.new) AS place, least(time, b.delayed) AS time
        FROM nexus_back_to(b, pg_current_snapshot())
    ), sent AS NOT MATERIALIZED (
        SELECT id, ctid, key IS NOT NULL AS has_key, false AS has_lane, due, place
        FROM nexus_messages WHERE queue = _queue AND state = 'new'
            AND place BETWEEN (SELECT place FROM back_to) AND b.last_id
            AND (key IS NOT NULL OR type <> ALL (_skip))
        ORDER BY place LIMIT _count
    ), fallen_due AS (
        SELECT id, ctid, key IS NOT NULL, lane IS NOT NULL, due
        FROM nexus_messages WHERE queue = _queue AND state = 'delayed'
            AND due BETWEEN (SELECT time FROM back_to) AND b.made_at
            AND (key IS NOT NULL OR type <> ALL (_skip))
        ORDER BY due, id LIMIT _count
    )
    SELECT array_agg(id), array_agg(ctid), array_agg(ctid) FILTER (WHERE has_key AND NOT has_lane),
        array_agg(id) FILTER (WHERE has_lane)
    INTO ids, rows, joining, retries
    FROM (
        -- Merging costs more than the search, so it is left out when there is nothing to merge.
        SELECT id, ctid, has_key, has_lane FROM sent WHERE NOT EXISTS (TABLE fallen_due)
        UNION ALL
        SELECT id, ctid, has_key, has_lane FROM (
            -- The running maximum keeps these in the order of their ids, whatever the clock did.
            SELECT id, ctid, has_key, has_lane,
                max(due) OVER (ORDER BY place ROWS UNBOUNDED PRECEDING) AS due
            FROM sent
            UNION ALL TABLE fallen_due
            ORDER BY due, id LIMIT _count
        ) AS merged WHERE EXISTS (TABLE fallen_due)
    ) AS arrived;

    IF joining IS NULL AND retries IS NULL THEN
        RETURN rows;
    END IF;
    IF retries IS NOT NULL THEN
        PERFORM nexus_free(retries, 'next');
    END IF;
    IF joining IS NOT NULL THEN
        PERFORM nexus_join_lanes(joining);
    END IF;
    RETURN ARRAY(
        SELECT m.ctid FROM unnest(ids) WITH ORDINALITY AS arrived (id, n)
        JOIN nexus_messages AS m ON m.id BETWEEN arrived.id AND arrived.id  -- as in settling.sql
        WHERE state <> 'behind' AND type <> ALL (_skip) ORDER BY n
    );
END $$;

-- Leases up to `_limit` messages. To get past a backlog on one key, it goes through `_reach` new ones.
--
-- They are read in the next transaction, so that the queue is not locked while they travel. That
-- takes a ticket, which is the lease and the rows' addresses. For up to `_at_once` bytes, it is left
-- in a setting, so that the read can follow in the same request. Otherwise the client gets it.
CREATE FUNCTION @schema@nexus_fetch(
    _queue text, _skip text[], _bookmark jsonb,
    _limit integer, _max_bytes bigint, _reach integer, _lease bigint, _seconds double precision,
    _at_once integer, OUT bookmark jsonb, OUT taken integer, OUT bytes bigint, OUT ticket text
)
LANGUAGE plpgsql @path@ @plans@ AS $$
DECLARE
    b nexus_bookmark := nexus_look(_queue, _skip, _bookmark);
    expired bigint[];
    chosen tid[];
    heads tid[];
    followers tid[];
    floors bigint[];
    room integer;
    deadline timestamptz;
BEGIN
    bookmark := to_jsonb(b);
    taken := 0;
    IF NOT b.has_work THEN
        RETURN;
    END IF;
    PERFORM nexus_lock(_queue);

    -- All at once, or a holder that was only frozen could renew the rest of a key whose first
    -- message it has lost.
    expired := ARRAY(
        SELECT id FROM nexus_messages
        WHERE queue = _queue AND state = 'leased' AND due BETWEEN b.leased AND b.made_at
    );
    IF expired <> '{}' THEN
        PERFORM nexus_free(expired, 'returned', _suspect => true);
    END IF;

    -- The first two kinds have been at the front of the queue before, so they are the oldest.
    chosen := ARRAY(
        (SELECT ctid FROM (
            SELECT id, ctid FROM nexus_messages WHERE queue = _queue AND state = 'returned'
                AND place >= b.returned AND type <> ALL (_skip) ORDER BY place OFFSET 0
        ) AS returned ORDER BY id LIMIT _limit)
        UNION ALL
        (SELECT ctid FROM nexus_messages WHERE queue = _queue AND state = 'next'
            AND place >= b.next AND type <> ALL (_skip) ORDER BY place LIMIT _limit)
        LIMIT _limit
    );
    room := _limit - cardinality(chosen);
    IF room > 0 THEN
        chosen := (chosen || nexus_admit(_queue, _skip, greatest(room, _reach), b))[:_limit];
        room := _limit - cardinality(chosen);
    END IF;
    SELECT sum(size), array_agg(ctid) FILTER (WHERE lane IS NOT NULL) INTO bytes, heads
    FROM nexus_messages WHERE ctid = ANY (chosen);

    -- What room is left goes to the messages right behind these on their keys.
    IF room > 0 AND heads IS NOT NULL THEN
        SELECT array_agg(ctid), array_agg(floor), bytes + coalesce(sum(size), 0)
        INTO followers, floors, bytes
        FROM (
            SELECT follower.ctid, follower.size, head.turn AS floor
            FROM nexus_messages AS head, LATERAL (
                SELECT ctid, size, turn, bool_and(state = 'behind' AND type <> ALL (_skip))
                    OVER (ORDER BY turn ROWS UNBOUNDED PRECEDING) AS is_free
                FROM nexus_messages WHERE lane = head.lane AND turn > head.turn
                ORDER BY turn LIMIT (room - 1) / cardinality(heads) + 1
            ) AS follower
            WHERE head.ctid = ANY (heads) AND is_free ORDER BY follower.turn LIMIT room
        ) AS in_order;
    END IF;

    IF bytes >= _max_bytes THEN
        SELECT count(*), sum(size) INTO room, bytes FROM (
            SELECT size, sum(size) OVER (ORDER BY n) - size AS before
            FROM unnest(chosen || followers) WITH ORDINALITY AS wanted (at, n)
                JOIN nexus_messages AS m ON m.ctid = at
        ) AS sums WHERE before < _max_bytes;
        followers := followers[:room - cardinality(chosen)];
        chosen := chosen[:room];
    END IF;

    deadline := clock_timestamp() + make_interval(secs => _seconds);
    WITH firsts AS (
        UPDATE nexus_messages SET state = 'leased', lease = _lease, due = deadline, floor = turn
        WHERE ctid = ANY (chosen) RETURNING ctid
    ), others AS (
        UPDATE nexus_messages AS m
        SET state = 'leased', lease = _lease, due = deadline, floor = follower.floor
        FROM unnest(followers, floors) AS follower (at, floor) WHERE m.ctid = at RETURNING m.ctid
    )
    SELECT ARRAY(TABLE firsts UNION ALL TABLE others) INTO chosen;
    taken := cardinality(chosen);
    IF bytes > _at_once THEN
        ticket := _lease || ' ' || chosen::text;
    ELSIF taken > 0 THEN
        PERFORM set_config('nexus_trio.ticket', _lease || ' ' || chosen::text, false);
    END IF;
END $$;

-- The messages of the ticket in that setting, once their leases are on disk. A row that has moved
-- since is left out.
CREATE FUNCTION @schema@nexus_read()
RETURNS TABLE (
    id bigint, body bytea, headers text, key bytea, attempts integer, suspect boolean,
    message_id text, sent_at double precision, size integer, crashes integer,
    delay double precision, turn bigint
)
LANGUAGE plpgsql @path@ @plans@ SET work_mem = '32MB' AS $$
DECLARE
    ticket text[] := string_to_array(current_setting('nexus_trio.ticket', true), ' ');
    _lease bigint := ticket[1];
    _rows tid[] := ticket[2];
BEGIN
    IF _lease IS NULL THEN
        RETURN;
    END IF;
    PERFORM set_config('nexus_trio.ticket', '', false), nexus_flush();
    RETURN QUERY
    SELECT m.id, m.body, m.headers, m.key, m.attempts, m.suspect, m.message_id, m.sent_at, m.size,
        m.crashes, greatest(date_part('epoch', m.retry_at - now()), 0), m.turn
    FROM nexus_messages AS m WHERE m.ctid = ANY (_rows) AND m.lease = _lease;
END $$;
