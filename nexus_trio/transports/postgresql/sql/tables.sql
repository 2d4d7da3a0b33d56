-- One row. `installation` tells these tables from those of any other database.
CREATE TABLE @schema@nexus_schema (
    version integer PRIMARY KEY,
    installation uuid NOT NULL DEFAULT gen_random_uuid()
);
INSERT INTO @schema@nexus_schema (version) VALUES (1);

-- Ids, places and turns. Without a cache, a number that is drawn later is always higher.
CREATE SEQUENCE @schema@nexus_ids CACHE 1;

-- Its value means nothing: see nexus_flush.
CREATE SEQUENCE @schema@nexus_flushes;

CREATE TYPE @schema@nexus_state AS ENUM (
    'new',       -- as it was sent
    'delayed',   -- sent with a delay, or waiting for its retry, until `due`
    'next',      -- the first of its key
    'behind',    -- waiting for an earlier message of its key
    'leased',    -- with a worker, until `due`
    'returned'   -- handed back, or taken back from a worker that vanished
);

CREATE TABLE @schema@nexus_messages (
    -- A lease adds a second entry for each id, which would split a full page of the index.
    id bigint PRIMARY KEY WITH (fillfactor = 45),
    -- Its order among the rows of its state. It is drawn anew whenever the state changes.
    place bigint NOT NULL,
    due timestamptz NOT NULL,
    sent_at double precision NOT NULL,
    state @schema@nexus_state NOT NULL,
    size integer NOT NULL,
    attempts integer NOT NULL DEFAULT 0,
    crashes integer NOT NULL DEFAULT 0,
    suspect boolean NOT NULL DEFAULT false,
    lease bigint,
    retry_at timestamptz,
    -- A message joins its key's lane when a worker first comes across it, and gets its turn there.
    lane bytea,
    turn bigint,
    -- No message of its lane has a turn below this.
    floor bigint,
    queue text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    message_id text NOT NULL,
    key bytea,
    -- JSON. The type jsonb would refuse a NUL.
    headers text NOT NULL,
    body bytea
) WITH (
    -- A lease writes each row once more. If that fits on the same page, its body is not logged again.
    fillfactor = 48,
    -- Shortening the file takes a lock that would hold up the senders' transactions.
    vacuum_truncate = false, toast.vacuum_truncate = false,
    vacuum_index_cleanup = true,
    autovacuum_vacuum_scale_factor = 0.05
);
CREATE INDEX nexus_messages_by_place ON @schema@nexus_messages (queue, state, place)
    WHERE state IN ('new', 'next', 'behind', 'returned');
CREATE INDEX nexus_messages_by_due ON @schema@nexus_messages (queue, state, due)
    WHERE state IN ('delayed', 'leased');
CREATE INDEX nexus_messages_by_lane ON @schema@nexus_messages (lane, turn) WHERE lane IS NOT NULL;

-- A parked message keeps the id that it has in the logs. The two texts are UTF-8, NULs and all.
CREATE TABLE @schema@nexus_failed (
    id bigint NOT NULL,
    failed_at timestamptz NOT NULL,
    sent_at double precision NOT NULL,
    size integer NOT NULL,
    attempts integer NOT NULL,
    queue text COLLATE "C" NOT NULL,
    type text COLLATE "C" NOT NULL,
    message_id text NOT NULL,
    error bytea NOT NULL,
    traceback bytea NOT NULL,
    key bytea,
    headers text NOT NULL,
    body bytea,
    PRIMARY KEY (queue, id)
);

-- The last two tables only spare workers a walk through dead rows, and may be emptied at any time.

-- No message of `lane` has a turn below `turn`.
CREATE TABLE @schema@nexus_floors (
    lane bytea NOT NULL,
    turn bigint NOT NULL,
    noted_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (lane, turn)
);

-- A crash or a failover empties an unlogged table. Ids may then be drawn a second time.
CREATE UNLOGGED TABLE @schema@nexus_epoch (
    one boolean PRIMARY KEY DEFAULT true CHECK (one),
    epoch uuid NOT NULL DEFAULT gen_random_uuid()
);
