-- What only PostgreSQL needs. A backup holds none of it.
CREATE TABLE format (version BIGINT NOT NULL);

-- One row. Servers, and commands on their machines, show `secret` to the leader.
CREATE TABLE leader (epoch BIGINT NOT NULL, server BIGINT NOT NULL, secret TEXT NOT NULL);
INSERT INTO leader VALUES (0, 0, '');

CREATE TABLE servers (id BIGINT PRIMARY KEY, addresses TEXT NOT NULL, beats BIGINT NOT NULL, seen TIMESTAMPTZ NOT NULL);

-- Where all tables are published for logical replication, one with no key could not be updated without this.
ALTER TABLE format REPLICA IDENTITY FULL;
ALTER TABLE leader REPLICA IDENTITY FULL;
ALTER TABLE identities_sealed REPLICA IDENTITY FULL;

-- Opens every transaction that writes. Its lock keeps the epoch as it is until that transaction ends.
CREATE FUNCTION check_epoch(own BIGINT) RETURNS BIGINT LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM leader WHERE epoch = own FOR SHARE;
    IF NOT FOUND THEN
        RAISE 'another server has become the leader';
    END IF;
    RETURN own;
END $$;

-- Statistics taken while a table was empty, as after its apps were deleted, make every plan look free: the planner then
-- goes through a whole index for one row. Autovacuum mends that only a minute later.
CREATE FUNCTION refresh_statistics(written TEXT) RETURNS BIGINT LANGUAGE plpgsql AS $$
BEGIN
    PERFORM FROM pg_class WHERE oid = written::regclass AND reltuples < 1000 AND pg_relation_size(oid) > 65536;
    IF FOUND THEN
        EXECUTE format('ANALYZE (SKIP_LOCKED) %I', written);
    END IF;
    RETURN 0;
END $$;

CREATE FUNCTION as_time(microseconds BIGINT) RETURNS TIMESTAMPTZ LANGUAGE sql STABLE
    AS $$ SELECT TIMESTAMPTZ 'epoch' + microseconds * INTERVAL '1 microsecond' $$;

CREATE FUNCTION as_json(document TEXT) RETURNS JSON LANGUAGE sql IMMUTABLE AS $$ SELECT document::json $$;

CREATE FUNCTION as_text(bytes BYTEA) RETURNS TEXT LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN convert_from(bytes, 'UTF8');
EXCEPTION WHEN character_not_in_repertoire THEN
    RETURN encode(bytes, 'escape');
END $$;

