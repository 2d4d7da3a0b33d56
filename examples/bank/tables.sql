-- What the tellers have accepted.
CREATE TABLE transfers (
    id uuid PRIMARY KEY,
    payer int NOT NULL,
    payee int NOT NULL,
    cents int NOT NULL CHECK (cents BETWEEN 1 AND 1000000)
);

-- What the workers make of it. No constraint here would stop a transfer from counting twice.
CREATE TABLE accounts (id int PRIMARY KEY, balance bigint NOT NULL);
CREATE TABLE bookings (transfer uuid NOT NULL);
CREATE TABLE receipts (transfer uuid NOT NULL);
