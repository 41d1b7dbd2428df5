import { closeSync, existsSync, openSync } from 'node:fs'
import { dirname, resolve } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import Database from 'better-sqlite3'
import { messageOf } from '../../core/events.js'
import type { Store, WriteResult } from '../../core/storage/store.js'
import { Batcher, batched, type Call, SERVER_TIMEOUT_MS } from '../kit/batcher.js'
import { packKey } from '../kit/packed-key.js'
import { pageOf } from '../kit/paging.js'
import { checkSchemaVersion } from '../kit/schema-version.js'
import { listClauses, rowOf, type SqlRow } from '../kit/sql.js'

/** The schema's version is its number of migrations. Add to the end; never edit. */
const MIGRATIONS: readonly string[] = [
  `create table unavez_keys (
     key blob not null,
     tenant text not null,
     revision integer not null,
     open integer not null,
     claimed_at integer not null,
     written_at integer not null,
     expires_at integer not null,
     body blob not null
   ) strict;
   create unique index unavez_keys_id on unavez_keys (key, tenant);
   create index unavez_keys_open on unavez_keys (claimed_at, key, tenant) where open;
   create index unavez_keys_expiry on unavez_keys (expires_at);`,
]

/**
 * The embedded store: one file, which the processes of one machine can share. Each commit is synced.
 *
 * @example
 * const store = await openSqlite('keys.db')
 */
export async function openSqlite(file: string): Promise<Store> {
  const db = await connect(file)
  const select = db.prepare<[Buffer, string], SqlRow>(
    'select revision, open, claimed_at, written_at, expires_at, body from unavez_keys where key = ? and tenant = ?',
  )
  const insert = db.prepare(
    `insert into unavez_keys (revision, open, claimed_at, written_at, expires_at, body, key, tenant)
     values (?, ?, ?, ?, ?, ?, ?, ?) on conflict do nothing`,
  )
  const update = db.prepare(
    `update unavez_keys set revision = ?, open = ?, claimed_at = ?, written_at = ?, expires_at = ?, body = ?
     where key = ? and tenant = ? and revision = ?`,
  )
  const purge = db.prepare(
    'delete from unavez_keys where rowid in (select rowid from unavez_keys where expires_at <= ? limit ?)',
  )
  // SQLite's own clock, so that it is the machine's whatever the application does to `Date`.
  const clock = db.prepare<[], number>("select cast(unixepoch('subsec') * 1000 as integer)").pluck()
  const now = (): number => clock.get() ?? 0

  function apply({ id, write, expected }: Call, at: number): WriteResult {
    const key = packKey(id.key)
    if (write) {
      const claimedAt = write.claimedAt ?? at
      const values = [
        write.revision,
        +write.open,
        claimedAt,
        at,
        claimedAt + write.lifetime,
        write.body,
        key,
        id.tenant,
      ]
      const { changes } = expected === undefined ? insert.run(values) : update.run(values, expected)
      if (changes === 1) return { written: true, now: at }
    }
    const found = select.get(key, id.tenant)
    return { written: false, now: at, row: found && rowOf(found, id.key, id.tenant) }
  }

  const applyAll = db.transaction((calls: Call[]) => {
    const at = now()
    return calls.map((call) => apply(call, at))
  })
  const batcher = new Batcher(1, (calls) =>
    whenFree(() => (calls.some((call) => call.write) ? applyAll.immediate(calls) : applyAll.deferred(calls))),
  )

  return {
    ...batched((call) => batcher.submit(call)),
    async list(query) {
      const { text, values } = listClauses(query)
      const named = Object.fromEntries(values.map((value, index) => [index + 1, value]))
      const found = await whenFree(() => db.prepare<[object], SqlRow>(`select * from unavez_keys ${text}`).all(named))
      return pageOf(
        now(),
        found.map((row) => ({ row: rowOf(row), at: Number(row.claimed_at) })),
        query.limit,
      )
    },
    purge: (limit) => whenFree(() => purge.run(now(), limit).changes),
    async close() {
      await batcher.idle()
      db.close()
    },
  }
}

async function connect(file: string): Promise<Database.Database> {
  if (!file || file === ':memory:') throw new TypeError('openSqlite needs a file. For tests, use openMemory().')
  const path = resolve(file)
  let db: Database.Database | undefined
  try {
    if (!existsSync(dirname(path))) throw new Error('its folder does not exist, so create that first')
    // SQLite gives its WAL the mode of this file. Closing a file that is open here would drop SQLite's locks on it.
    if (!existsSync(path)) closeSync(openSync(path, 'a', 0o600))
    const opened = new Database(path, { timeout: 0 })
    db = opened
    await whenFree(() => {
      if (opened.pragma('journal_mode = wal', { simple: true }) !== 'wal')
        throw new Error('its file system cannot hold a WAL')
      // WAL mode would default to NORMAL, which loses commits on power failure. On macOS only fullfsync reaches the disk.
      opened.exec('pragma synchronous = full; pragma fullfsync = on; pragma secure_delete = fast')
      migrate(opened)
    })
    return opened
  } catch (error) {
    db?.close()
    throw new Error(`Cannot open the SQLite store ${path}: ${messageOf(error)}`, { cause: error })
  }
}

function migrate(db: Database.Database): void {
  // A table, since `user_version` belongs to whoever owns the file.
  db.exec('create table if not exists unavez_migrations (version integer primary key)')
  const version = (): number => db.prepare<[], number>('select max(version) from unavez_migrations').pluck().get() ?? 0
  checkSchemaVersion(version(), MIGRATIONS.length)
  if (version() === MIGRATIONS.length) return
  db.transaction(() => {
    for (const sql of MIGRATIONS.slice(version())) {
      db.exec(sql)
      db.prepare('insert into unavez_migrations values (?)').run(version() + 1)
    }
  }).immediate()
}

/** SQLite's own wait for another process's lock would block the event loop. */
async function whenFree<T>(work: () => T): Promise<T> {
  const deadline = performance.now() + SERVER_TIMEOUT_MS
  for (let pause = 1; ; pause = Math.min(pause + 1, 10)) {
    try {
      return work()
    } catch (error) {
      const busy = error instanceof Database.SqliteError && error.code.startsWith('SQLITE_BUSY')
      if (!busy || performance.now() > deadline) throw error
      await sleep(pause)
    }
  }
}
