-- While any transaction in the database stays open, deleted rows stay in the indexes. A search
-- from the start would walk through them all, so each worker keeps a bookmark, and starts there.
--
-- Rows commit out of order, and can appear before a bookmark. So it also lists the transactions
-- that were open, each with the lowest place and time that it can have written. When one of them
-- ends, the next search starts from there.
CREATE TYPE @schema@nexus_bookmark AS (
    epoch text,
    -- The last number that was drawn, and the time, when it was made.
    last_id bigint,
    made_at timestamptz,
    open_xids xid8[],
    open_places bigint[],
    open_times timestamptz[],
    -- A snapshot lists no transaction from its `horizon` on. If some had begun, up to `next_xid`,
    -- they share one place and time: each savepoint counts as one, so there can be millions.
    horizon xid8,
    next_xid xid8,
    unlisted_place bigint,
    unlisted_time timestamptz,
    -- For each state, where the first row is or will be.
    new bigint,
    next bigint,
    returned bigint,
    delayed timestamptz,
    leased timestamptz,
    -- Whether a fetch has anything to do. If not, it will after `quiet_for` seconds, if that is set.
    has_work boolean,
    quiet_for double precision
);

-- The lowest place and time that the transactions which have ended since `b` can have written.
CREATE FUNCTION @schema@nexus_back_to(b @schema@nexus_bookmark, _now pg_snapshot)
RETURNS TABLE (place bigint, "time" timestamptz)
LANGUAGE sql STABLE AS $$
    SELECT min(place), min(time) FROM (
        SELECT place, time FROM unnest(b.open_xids, b.open_places, b.open_times) AS listed (xid, place, time)
        WHERE pg_visible_in_snapshot(xid, _now)
        UNION ALL
        SELECT b.unlisted_place, b.unlisted_time WHERE pg_snapshot_xmax(_now) > b.horizon
    ) AS ended
$$;

-- Moves a bookmark on, for a worker that leaves out the types `_skip`. This takes no lock.
CREATE FUNCTION @schema@nexus_look(_queue text, _skip text[], _bookmark jsonb)
RETURNS @schema@nexus_bookmark
LANGUAGE plpgsql @path@ @plans@ AS $$
DECLARE
    was nexus_bookmark := jsonb_populate_record(NULL::nexus_bookmark, _bookmark);
    b nexus_bookmark;
    snapshot pg_snapshot;
    back_to_place bigint;
    back_to_time timestamptz;
BEGIN
    IF current_setting('transaction_read_only')::boolean THEN  -- or it would just look empty
        RAISE 'the server is read-only' USING ERRCODE = 'read_only_sql_transaction';
    END IF;

    -- In this order, so that a transaction from `next_xid` on writes only later places and times.
    b.last_id := (SELECT last_value - (NOT is_called)::int FROM nexus_ids);
    b.made_at := clock_timestamp();
    snapshot := pg_current_snapshot();
    b.horizon := pg_snapshot_xmax(snapshot);
    b.next_xid := (b.horizon::text::bigint + age(xid(b.horizon)))::text;

    b.epoch := (SELECT epoch FROM nexus_epoch) || '/' || date_part('epoch', pg_postmaster_start_time());
    IF b.epoch IS NULL THEN
        INSERT INTO nexus_epoch DEFAULT VALUES ON CONFLICT DO NOTHING;
    END IF;
    IF (b.epoch = was.epoch AND b.last_id >= was.last_id AND b.made_at >= was.made_at) IS NOT TRUE THEN
        was := jsonb_populate_record(NULL::nexus_bookmark, '{
            "last_id": 0, "new": 0, "next": 0, "returned": 0,
            "made_at": "-infinity", "delayed": "-infinity", "leased": "-infinity"}');
    END IF;

    SELECT array_agg(xid),
        array_agg(coalesce(was.open_places[n], was.unlisted_place, was.last_id + 1)),
        array_agg(coalesce(was.open_times[n], was.unlisted_time, was.made_at))
    INTO b.open_xids, b.open_places, b.open_times
    FROM pg_snapshot_xip(snapshot) AS xid, array_position(was.open_xids, xid) AS n;

    IF b.horizon < was.next_xid THEN  -- some of them were unlisted the last time too
        b.unlisted_place := was.unlisted_place;
        b.unlisted_time := was.unlisted_time;
    ELSIF b.horizon < b.next_xid THEN
        b.unlisted_place := was.last_id + 1;
        b.unlisted_time := was.made_at;
    END IF;

    IF was.open_xids IS NOT NULL OR was.unlisted_place IS NOT NULL THEN
        SELECT place, time INTO back_to_place, back_to_time FROM nexus_back_to(was, snapshot);
    END IF;

    -- A message with a key is never passed over, since it has to join its lane.
    SELECT
        (SELECT place FROM nexus_messages WHERE queue = _queue AND state = 'new'
            AND place >= least(was.new, back_to_place) AND (key IS NOT NULL OR type <> ALL (_skip))
            ORDER BY place LIMIT 1),
        (SELECT place FROM nexus_messages WHERE queue = _queue AND state = 'next'
            AND place >= least(was.next, back_to_place) AND type <> ALL (_skip)
            ORDER BY place LIMIT 1),
        (SELECT place FROM nexus_messages WHERE queue = _queue AND state = 'returned'
            AND place >= least(was.returned, back_to_place) AND type <> ALL (_skip)
            ORDER BY place LIMIT 1),
        (SELECT due FROM nexus_messages WHERE queue = _queue AND state = 'delayed'
            AND due BETWEEN least(was.delayed, back_to_time) AND b.made_at + interval '1 second'
            AND (key IS NOT NULL OR type <> ALL (_skip))
            ORDER BY due LIMIT 1),
        (SELECT due FROM nexus_messages WHERE queue = _queue AND state = 'leased'
            AND due BETWEEN least(was.leased, back_to_time) AND b.made_at
            ORDER BY due LIMIT 1)
    INTO b.new, b.next, b.returned, b.delayed, b.leased;

    b.quiet_for := date_part('epoch', b.delayed - b.made_at);
    b.has_work := num_nonnulls(b.new, b.next, b.returned, b.leased) > 0 OR (b.quiet_for <= 0) IS TRUE;
    b.new := least(b.new, b.last_id + 1);
    b.next := least(b.next, b.last_id + 1);
    b.returned := least(b.returned, b.last_id + 1);
    b.delayed := least(b.delayed, b.made_at);
    b.leased := least(b.leased, b.made_at);
    RETURN b;
END $$;
