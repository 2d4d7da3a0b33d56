-- State that a queue's clients share: unique values, schedules, replies and pauses.
CREATE TABLE @schema@nexus_entries (
    expires timestamptz NOT NULL,
    queue text COLLATE "C" NOT NULL,
    name text COLLATE "C" NOT NULL,
    value bytea NOT NULL,
    PRIMARY KEY (queue, name)
) WITH (vacuum_truncate = false);
CREATE INDEX nexus_entries_by_expiry ON @schema@nexus_entries (expires);

-- Sets an entry if it has the expected value, where null expects none, and then sends as
-- nexus_send_batch does. It waits for an open transaction that has set the same entry.
CREATE FUNCTION @schema@nexus_swap(
    _queue text, _messages text, _bytes bytea, _installation text,
    _name text, _expected bytea, _value bytea, _seconds float8
) RETURNS boolean
LANGUAGE plpgsql @path@ AS $$
DECLARE
    _now timestamptz := clock_timestamp();
    _expires timestamptz := _now + make_interval(secs => _seconds);
BEGIN
    IF _installation <> nexus_installation() THEN
        RAISE 'this connection is to another database than the queue''s' USING ERRCODE = 'NX001';
    ELSIF _expected IS NOT NULL THEN
        UPDATE nexus_entries SET value = _value, expires = _expires
        WHERE queue = _queue AND name = _name AND value = _expected AND expires > _now;
    -- It looks first, since the insert would lock a live entry until the transaction ends.
    ELSIF EXISTS (SELECT FROM nexus_entries WHERE queue = _queue AND name = _name AND expires > _now)
    THEN
        RETURN false;
    ELSE
        INSERT INTO nexus_entries AS old VALUES (_expires, _queue, _name, _value)
        ON CONFLICT (queue, name) DO UPDATE SET value = _value, expires = _expires
        WHERE old.expires <= _now;
    END IF;
    IF NOT FOUND THEN
        RETURN false;
    ELSIF _messages <> '[]' THEN
        PERFORM nexus_send_batch(_queue, _messages, _bytes);
    END IF;
    RETURN true;
END $$;

-- The same for a connection that many callers share. It returns null where the other would wait.
CREATE FUNCTION @schema@nexus_try_swap(text, text, bytea, text, text, bytea, bytea, float8)
RETURNS boolean
LANGUAGE plpgsql @path@ SET lock_timeout = '5ms' AS $$
BEGIN
    RETURN nexus_swap($1, $2, $3, $4, $5, $6, $7, $8);
EXCEPTION WHEN lock_not_available THEN
    RETURN NULL;
END $$;
