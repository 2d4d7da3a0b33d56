-- Sending only inserts. It reads nothing that changes and waits for no lock, so it is safe in any
-- transaction. The workers put the messages of a key in order.

-- A restored copy has the same row, so the database's own number counts too.
CREATE FUNCTION @schema@nexus_installation() RETURNS text
LANGUAGE plpgsql STABLE @path@ AS $$
BEGIN
    RETURN (SELECT installation FROM nexus_schema) || '/'
        || (SELECT oid FROM pg_database WHERE datname = current_database());
END $$;

CREATE FUNCTION @schema@nexus_channel(_queue text) RETURNS text
LANGUAGE sql STABLE AS $$
    SELECT 'nexus_' || left(encode(sha256(convert_to(_queue, 'UTF8')), 'hex'), 32)
$$;

-- Transactions that notify commit one at a time, and cannot be prepared. So only one open
-- transaction does it, and nobody waits for that right. Workers find the others' rows by polling.
-- The lock's first number is arbitrary. With 0 it guards the set-up, and with 2 that of nexus_once.
CREATE FUNCTION @schema@nexus_notify(_queue text) RETURNS boolean
LANGUAGE plpgsql @path@ AS $$
BEGIN
    IF current_setting('max_prepared_transactions') <> '0' THEN
        RETURN false;
    ELSIF NOT pg_try_advisory_xact_lock(1853388915, 1) THEN
        RETURN false;
    END IF;
    PERFORM pg_notify(nexus_channel(_queue), '');
    RETURN true;
END $$;

-- `_messages` is a JSON array that has this array for each message:
--     [type, headers as a JSON text, message_id, sent_at, delay, start, key's length, body's length]
-- Its key and then its body lie in `_bytes`, from the offset `start`. A null length means none.
-- Returns whether the commit will wake idle workers.
CREATE FUNCTION @schema@nexus_send_batch(
    _queue text, _messages text, _bytes bytea, _installation text DEFAULT NULL
) RETURNS boolean
LANGUAGE plpgsql @path@ SET plan_cache_mode = force_generic_plan AS $$
BEGIN
    IF _installation IS NOT NULL THEN
        -- Null means that the tables are newer than this transaction's snapshot, as on first use.
        IF _installation <> nexus_installation() THEN
            RAISE 'this connection is to another database than the queue''s' USING ERRCODE = 'NX001';
        END IF;
    END IF;
    IF coalesce(octet_length(_queue), 0) NOT BETWEEN 1 AND 255 THEN
        RAISE 'a queue''s name must have 1 to 255 bytes' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    PERFORM pg_current_xact_id();  -- before any id is drawn: nexus_look relies on that
    INSERT INTO nexus_messages
        (id, place, due, sent_at, state, size, queue, type, message_id, key, headers, body)
    SELECT id, id, clock_timestamp() + make_interval(secs => delay),
        coalesce(sent_at, date_part('epoch', clock_timestamp())),
        CASE WHEN delay > 0 THEN 'delayed'::nexus_state ELSE 'new' END,
        coalesce(key_length, 0) + octet_length(headers) + coalesce(body_length, 0),
        _queue, type, coalesce(message_id, replace(gen_random_uuid()::text, '-', '')),
        substr(_bytes, start + 1, key_length), headers,
        substr(_bytes, start + 1 + coalesce(key_length, 0), body_length)
    FROM (
        SELECT nextval('nexus_ids') AS id, m ->> 0 AS type, m ->> 1 AS headers,
            m ->> 2 AS message_id, (m ->> 3)::float8 AS sent_at,
            least(greatest((m ->> 4)::float8, 0), 1e12) AS delay, (m ->> 5)::int AS start,
            (m ->> 6)::int AS key_length, (m ->> 7)::int AS body_length
        FROM jsonb_array_elements(_messages::jsonb) AS m
    ) AS sent;
    RETURN nexus_notify(_queue);
END $$;

-- For other languages, and for triggers. Returns the message's id.
CREATE FUNCTION @schema@nexus_send(
    queue text, type text, body bytea,
    key text DEFAULT NULL, delay interval DEFAULT NULL, headers jsonb DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql @path@ AS $$
DECLARE
    message_id text := replace(gen_random_uuid()::text, '-', '');
    raw_key bytea := convert_to(key, 'UTF8');
BEGIN
    headers := coalesce(headers, '{}');
    IF coalesce(type, '') = '' THEN
        RAISE 'a message needs a type' USING ERRCODE = 'invalid_parameter_value';
    ELSIF jsonb_typeof(headers) <> 'object'
        OR jsonb_path_exists(headers, 'strict $.* ? (@.type() != "string")', silent => true) THEN
        RAISE 'headers must be a JSON object of strings' USING ERRCODE = 'invalid_parameter_value';
    END IF;
    headers := headers || jsonb_build_object('type', type);
    IF greatest(octet_length(raw_key), octet_length(headers::text)) > 65536 THEN
        RAISE 'the key and the headers may each have 65536 bytes at most'
            USING ERRCODE = 'invalid_parameter_value';
    END IF;
    PERFORM nexus_send_batch(
        queue,
        jsonb_build_array(jsonb_build_array(
            type, headers::text, message_id, NULL, date_part('epoch', delay),
            0, octet_length(raw_key), octet_length(body)
        ))::text,
        coalesce(raw_key, '') || coalesce(body, '')
    );
    RETURN message_id;
END $$;

CREATE FUNCTION @schema@nexus_send(
    queue text, type text, body text,
    key text DEFAULT NULL, delay interval DEFAULT NULL, headers jsonb DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql @path@ AS $$
BEGIN
    RETURN nexus_send(queue, type, convert_to(body, 'UTF8'), key, delay, headers);
END $$;

CREATE FUNCTION @schema@nexus_send(
    queue text, type text, body json,
    key text DEFAULT NULL, delay interval DEFAULT NULL, headers jsonb DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql @path@ AS $$
BEGIN
    RETURN nexus_send(queue, type, body::text, key, delay, headers);
END $$;

CREATE FUNCTION @schema@nexus_send(
    queue text, type text, body jsonb,
    key text DEFAULT NULL, delay interval DEFAULT NULL, headers jsonb DEFAULT NULL
) RETURNS text
LANGUAGE plpgsql @path@ AS $$
BEGIN
    RETURN nexus_send(queue, type, body::text, key, delay, headers);
END $$;

-- A parked message is sent anew, under its old message_id. Returns how many were still there.
CREATE FUNCTION @schema@nexus_requeue(_queue text, _ids bigint[]) RETURNS bigint
LANGUAGE plpgsql @path@ AS $$
DECLARE
    requeued bigint;
BEGIN
    PERFORM pg_current_xact_id();
    WITH parked AS (DELETE FROM nexus_failed WHERE queue = _queue AND id = ANY (_ids) RETURNING *)
    INSERT INTO nexus_messages
        (id, place, due, sent_at, state, size, queue, type, message_id, key, headers, body)
    SELECT new_id, new_id, clock_timestamp(), sent_at, 'new', size, queue, type, message_id,
        key, headers, body
    FROM (SELECT nextval('nexus_ids') AS new_id, * FROM parked ORDER BY id) AS in_order;
    GET DIAGNOSTICS requeued = ROW_COUNT;
    PERFORM nexus_notify(_queue);
    RETURN requeued;
END $$;
