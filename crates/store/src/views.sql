-- For users' own queries: docs/postgresql.md describes them. The `as_…` functions stand for each store's conversions.
CREATE VIEW task_records AS
SELECT
    t.id AS task_id,
    t.app AS app_id,
    m.name AS module,
    CASE CASE WHEN l.host IS NULL THEN t.state ELSE 2 END
        WHEN 0 THEN 'succeeded' WHEN 2 THEN 'queued' WHEN 3 THEN 'running' WHEN 4 THEN 'failed'
        WHEN 5 THEN 'cancelled' WHEN 6 THEN 'initial' WHEN 12 THEN 'blocked' ELSE 'ready'
    END AS status,
    CASE WHEN t.state IN (0, 4, 5) THEN t.code END AS code,
    CASE WHEN t.state IN (0, 4, 5) THEN t.cause END AS cause,
    t.attempts,
    COALESCE(l.host, t.host) AS host,
    t.vtask AS vtask_id,
    as_time(t.created) AS created,
    as_text(t.body) AS body,
    as_json(COALESCE(t.headers, '{}')) AS headers
FROM tasks t JOIN modules m ON m.id = t.module
LEFT JOIN leases l ON l.first_task <= t.id
    AND l.last_task = CASE WHEN t.state = 1 THEN (SELECT min(last_task) FROM leases WHERE last_task >= t.id) END
WHERE t.state < 10 OR t.state = 12;

CREATE VIEW attempt_records AS
SELECT
    a.id AS attempt_id,
    a.task AS task_id,
    a.app AS app_id,
    m.name AS module,
    a.number AS attempt,
    a.host,
    a.slot,
    a.code,
    a.cause,
    as_time(a.dispatched) AS dispatched,
    as_time(a.started) AS started,
    as_time(a.started + a.duration_us) AS ended,
    a.duration_us / CAST(1e6 AS DOUBLE PRECISION) AS seconds,
    a.cpu_us / CAST(1e6 AS DOUBLE PRECISION) AS cpu_seconds,
    a.peak_memory_kb,
    as_text(CASE WHEN a.stdout_chunks = 0 THEN a.stdout END) AS stdout,
    as_text(a.stderr) AS stderr
FROM attempts a JOIN modules m ON m.id = a.module;
