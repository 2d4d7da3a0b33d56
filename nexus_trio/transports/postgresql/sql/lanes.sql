-- Key order. Of the messages in a lane only the first is ever 'next' or 'returned', so a backlog
-- on one key is never searched for the others.

-- The workers of a queue change it one at a time. Each holds this lock within one statement, so one
-- that freezes holds up nobody. Nor does it wait for the disk meanwhile: see nexus_flush.
-- Under it, no row moves unless we move it, so a row's address (`ctid`) can spare a look-up.
CREATE FUNCTION @schema@nexus_lock(_queue text) RETURNS void
LANGUAGE plpgsql @path@ AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'a worker must see what was committed while it waited for the lock: use READ COMMITTED';
    END IF;
    PERFORM set_config('synchronous_commit', 'off', true);
    PERFORM pg_advisory_xact_lock('nexus_messages'::regclass::oid::int, hashtext(_queue));
    PERFORM pg_advisory_xact_lock_shared('nexus_ids'::regclass::oid::int, 0);  -- see nexus_keep_workers_out
    PERFORM pg_current_xact_id();  -- before any place is drawn: nexus_look relies on that
END $$;

-- In a transaction of its own, this returns when the earlier ones are as safe as the server's
-- synchronous_commit asks. Setting a sequence writes to the log, and takes no lock.
CREATE FUNCTION @schema@nexus_flush() RETURNS void
LANGUAGE plpgsql @path@ AS $$
BEGIN
    PERFORM setval('nexus_flushes', 1);
END $$;

CREATE FUNCTION @schema@nexus_prune_floors() RETURNS void
LANGUAGE plpgsql @path@ AS $$
BEGIN
    IF pg_try_advisory_xact_lock('nexus_floors'::regclass::oid::int, 0) THEN
        DELETE FROM nexus_floors WHERE noted_at < now() - interval '5 minutes';
    END IF;
END $$;

-- Puts these messages at the back of their lanes, in the order given.
CREATE FUNCTION @schema@nexus_join_lanes(_rows tid[]) RETURNS void
LANGUAGE plpgsql @path@ @plans@ AS $$
BEGIN
    WITH joining AS MATERIALIZED (
        SELECT at, nextval('nexus_ids') AS turn,
            substr(sha256(convert_to(queue, 'UTF8') || decode('00', 'hex') || key), 1, 16) AS lane
        FROM unnest(_rows) WITH ORDINALITY AS given (at, n) JOIN nexus_messages AS m ON m.ctid = at
        ORDER BY n
    ), placed AS MATERIALIZED (
        SELECT *, CASE WHEN turn > min(turn) OVER (PARTITION BY lane) THEN false ELSE (
            SELECT turn FROM nexus_messages WHERE lane = joining.lane AND turn >= coalesce(
                (SELECT turn FROM nexus_floors WHERE lane = joining.lane ORDER BY turn DESC LIMIT 1), 0)
            ORDER BY turn DESC LIMIT 1
        ) IS NULL END AS is_first
        FROM joining
    ), floors AS (
        -- To find a lane empty is to walk through its dead rows. A floor now and then keeps that
        -- walk short, and costs little where each key is used once.
        INSERT INTO nexus_floors (lane, turn)
        SELECT lane, turn FROM placed WHERE is_first AND hashint8(turn) % 8 = 0
        ON CONFLICT DO NOTHING
    )
    UPDATE nexus_messages AS m
    SET lane = placed.lane, turn = placed.turn, place = placed.turn,
        state = CASE WHEN is_first THEN 'next'::nexus_state ELSE 'behind' END
    FROM placed WHERE m.ctid = at;
END $$;

-- Gives `_state` to the first message of each of these lanes, if that is still 'behind'.
CREATE FUNCTION @schema@nexus_advance_lanes(_lanes bytea[], _floors bigint[], _state @schema@nexus_state)
RETURNS void
LANGUAGE plpgsql @path@ @plans@ AS $$
BEGIN
    UPDATE nexus_messages SET state = _state, place = nextval('nexus_ids')
    WHERE ctid = ANY (ARRAY(
        SELECT head.ctid
        FROM (
            SELECT lane, max(floor) AS floor FROM unnest(_lanes, _floors) AS given (lane, floor)
            GROUP BY lane
        ) AS lanes, LATERAL (
            SELECT ctid, state FROM nexus_messages WHERE lane = lanes.lane AND turn >= lanes.floor
            ORDER BY turn LIMIT 1
        ) AS head
        WHERE head.state = 'behind'
    ));
END $$;

-- Lets anyone take these messages, which have all been leased before, when their turn has come.
CREATE FUNCTION @schema@nexus_free(_ids bigint[], _state @schema@nexus_state, _suspect boolean DEFAULT false)
RETURNS void
LANGUAGE plpgsql @path@ @plans@ AS $$
DECLARE
    lanes bytea[];
    floors bigint[];
BEGIN
    WITH freed AS (
        UPDATE nexus_messages
        SET state = CASE WHEN lane IS NULL THEN _state ELSE 'behind' END,
            place = nextval('nexus_ids'), lease = NULL, suspect = suspect OR _suspect
        WHERE id = ANY (_ids) RETURNING lane, floor
    )
    SELECT array_agg(lane), array_agg(floor) INTO lanes, floors FROM freed WHERE lane IS NOT NULL;
    IF lanes IS NOT NULL THEN
        PERFORM nexus_advance_lanes(lanes, floors, _state);
    END IF;
END $$;

-- A DELETE by hand shuts out the workers before it locks any row. Otherwise one could deadlock with
-- it, or give a key's turn to a row that is about to go. Nobody knows yet which queues it touches.
CREATE FUNCTION @schema@nexus_keep_workers_out() RETURNS trigger
LANGUAGE plpgsql @path@ AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        RAISE 'messages can be deleted only in a READ COMMITTED transaction';
    END IF;
    PERFORM pg_advisory_xact_lock('nexus_ids'::regclass::oid::int, 0);
    PERFORM pg_current_xact_id();  -- as in nexus_lock
    RETURN NULL;
END $$;

CREATE TRIGGER nexus_keep_workers_out BEFORE DELETE ON @schema@nexus_messages FOR EACH STATEMENT
WHEN (current_setting('nexus_trio.acking', true) IS DISTINCT FROM 'on')
EXECUTE FUNCTION @schema@nexus_keep_workers_out();

-- Somebody who deletes the first message of a key by hand must not leave the rest waiting.
CREATE FUNCTION @schema@nexus_deleted_by_hand() RETURNS trigger
LANGUAGE plpgsql @path@ AS $$
BEGIN
    PERFORM nexus_advance_lanes(ARRAY[old.lane], ARRAY[coalesce(old.floor, old.turn)], 'next');
    RETURN NULL;
END $$;

CREATE TRIGGER nexus_deleted_by_hand AFTER DELETE ON @schema@nexus_messages FOR EACH ROW
WHEN (old.lane IS NOT NULL AND old.state <> 'behind'
    AND current_setting('nexus_trio.acking', true) IS DISTINCT FROM 'on')
EXECUTE FUNCTION @schema@nexus_deleted_by_hand();
