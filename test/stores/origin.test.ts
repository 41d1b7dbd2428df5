/** What PostgreSQL shows of a restore, on real servers with their own backup tools. */
import { join } from 'node:path'
import pg from 'pg'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { postgresTool, sql, startPgBouncer, startPostgres } from '../../harness/postgres.js'
import { cleanUp, scratchFolder } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { initStore } from '../../harness/stores.js'
import { Connections } from '../../src/stores/postgres/connections.js'
import { originReader } from '../../src/stores/postgres/origin.js'
import { LONG } from '../support/long.js'

async function originOf(url) {
  const connections = new Connections(pg.Pool, { connectionString: url }, 1)
  return originReader(connections, 'public.unavez_keys')().finally(() => connections.end())
}

async function newDatabase(server, name, how = '') {
  await sql(server.url, `create database ${name} ${how}`)
  return server.url.replace(/postgres$/, name)
}

async function newStore(server, name) {
  const url = await newDatabase(server, name)
  await initStore(url)
  return url
}

async function dumpOf(url) {
  const file = join(scratchFolder(), 'dump')
  await postgresTool('pg_dump', '--format=custom', '--file', file, url)
  return (into) => postgresTool('pg_restore', '--clean', '--if-exists', '--dbname', into, file)
}

const asApp = (url) => url.replace('postgres@', 'app@')

describe.skipIf(!has('postgres', 'pgbouncer'))("a PostgreSQL store's origin", () => {
  let server
  beforeAll(async () => {
    server = await startPostgres()
    await sql(server.url, 'create role app login')
  })
  afterAll(cleanUp)

  test('outlasts maintenance, a new name and a crash, and is the same for any role and behind PgBouncer', async () => {
    const url = await newStore(server, 'steady')
    const origin = await originOf(url)
    expect(origin).toMatch(/^cluster \d+, timeline 00000001, database \d+, table \d+$/)
    for (const chore of [
      'vacuum full',
      'cluster unavez_keys using unavez_keys_pkey',
      'reindex database steady',
      'select pg_switch_wal()',
    ]) {
      await sql(url, chore)
      expect(await originOf(url), chore).toBe(origin)
    }
    await server.crashAndRestart()
    const pooled = (await startPgBouncer(server)).url.replace(/postgres$/, 'steady')
    expect([await originOf(asApp(url)), await originOf(url)]).toEqual([origin, origin])
    await sql(server.url, 'alter database steady rename to renamed')
    expect(await originOf(pooled.replace(/steady$/, 'renamed'))).toBe(origin)
  })

  test('changes when a dump is restored in place or in another database, and in a copy of the database', async () => {
    const url = await newStore(server, 'dumped')
    const origins = [await originOf(url), await originOf(await newDatabase(server, 'copied', 'template dumped'))]
    const restore = await dumpOf(url)
    for (const into of [url, await newDatabase(server, 'other'), url]) {
      await restore(into)
      origins.push(await originOf(into))
    }
    expect(new Set(origins).size).toBe(5)
  })

  test('differs in another cluster, even where the table gets the same id', LONG, async () => {
    const restore = await dumpOf(await newStore(server, 'moved'))
    const origins = []
    for (const { url } of [await startPostgres({}, 'initdb'), await startPostgres({}, 'initdb')]) {
      await restore(url)
      origins.push((await originOf(url)).split(', '))
    }
    expect(origins[0].slice(1)).toEqual(origins[1].slice(1))
    expect(origins[0][0]).not.toBe(origins[1][0])
  })

  test('changes as soon as a recovery to a point in time ends, and is not given by a standby', LONG, async () => {
    const url = await newStore(server, 'recovered')
    const target = { recovery_target_name: 'before', recovery_target_action: 'promote' }
    const copy = (await startPostgres(target, server)).url.replace(/postgres$/, 'recovered')
    await expect(originOf(copy)).rejects.toThrow(/replica/)
    await sql(url, "select pg_create_restore_point('before'), pg_switch_wal()")
    const origin = (await originOf(url)).replace('timeline 00000001', 'timeline 00000002')
    await expect.poll(() => sql(copy, 'select pg_is_in_recovery() as is')).toEqual([{ is: false }])
    expect(await originOf(copy)).toBe(origin)
    await sql(copy, 'checkpoint')
    expect(await originOf(copy)).toBe(origin)
  })

  const failingWith = (code) => `alter function pg_walfile_name rename to hidden;
    create function pg_catalog.pg_walfile_name(pg_lsn) returns text language plpgsql as $$ begin raise sqlstate '${code}'; end $$`

  test.each([
    ['revoked', 'revoke execute on function pg_walfile_name, pg_control_system from public', /^database/],
    ['missing', 'alter function pg_walfile_name rename to hidden', /^cluster \d+, database/],
    ['unsupported', failingWith('0A000'), /^cluster \d+, database/],
    ['disabled', failingWith('55000'), /^cluster \d+, database/],
  ])('is the same for every role where a function is %s, and still shows a restore', async (name, change, form) => {
    const url = await newStore(server, name)
    const restore = await dumpOf(url)
    await sql(url, change)
    const origin = await originOf(url)
    expect(origin).toMatch(form)
    expect(await originOf(asApp(url))).toBe(origin)
    await restore(url)
    expect(await originOf(url)).not.toBe(origin)
  })

  test('is never shortened by a passing failure', async () => {
    const url = await newStore(server, 'cancelled')
    await sql(url, failingWith('57014'))
    await expect(originOf(url)).rejects.toMatchObject({ code: '57014' })
  })
})
