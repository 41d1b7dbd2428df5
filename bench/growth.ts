import { statSync } from 'node:fs'
import Database from 'better-sqlite3'
import { openStore, type Store } from '../dist/index.js'
import { sql } from '../harness/postgres.js'
import { cleanUp } from '../harness/processes.js'
import { redis } from '../harness/redis.js'
import { startStore } from '../harness/stores.js'
import { TENANT } from './payment.js'
import { type Contender, IN_FLIGHT, race, ratio, sample, type Timing, type Verdict } from './rounds.js'
import { claimAndComplete, engineOn, OUTCOME, RESPONSE_BYTES } from './rows.js'
import { fileOf, SQL_STORES, type SqlKind } from './stores.js'

const SIZED_KEYS = 200_000

/** Completed keys, oldest first, a tenth of them expired. The indexes are built afterwards, which is far quicker. */
async function fill(kind: SqlKind, url: string, count: number): Promise<void> {
  const step = (90 * 86_400_000) / count
  const claimedAt = `${Date.now() - 99 * 86_400_000} + cast(n * ${step.toFixed(3)} as bigint)`
  // What an operation id of that moment is filed under.
  const lookup = `((${claimedAt}) / 256) % ${2 ** 24} * 128 + n % 128`
  const insert = (key: string, body: string, numbers: string): string =>
    `insert into unavez_keys (key, tenant, revision, open, claimed_at, written_at, kept_until, body, lookup)
     select ${key}, '${TENANT}', n, false, ${claimedAt}, ${claimedAt}, ${claimedAt} + ${90 * 86_400_000}, ${body}, ${lookup} from ${numbers}`
  const body = Buffer.from(OUTCOME.body).toString('hex')
  if (kind === 'postgres') {
    await sql(url, 'alter table unavez_keys drop constraint unavez_keys_pkey; drop index unavez_keys_lookup')
    await sql(
      url,
      insert("'\\xff'::bytea || uuid_send(gen_random_uuid())", `'\\x${body}'::bytea`, `generate_series(1, ${count}) n`),
    )
    for (const statement of [
      "set maintenance_work_mem = '1GB'; alter table unavez_keys add primary key (key, tenant)",
      "set maintenance_work_mem = '1GB'; create index unavez_keys_lookup on unavez_keys (lookup) where lookup is not null",
      'vacuum analyze',
      'checkpoint',
    ])
      await sql(url, statement)
    return
  }
  const db = new Database(fileOf(url))
  const named = "select sql from sqlite_schema where name in ('unavez_keys_id', 'unavez_keys_lookup')"
  const indexes = db.prepare<[], string>(named).pluck().all().join(';')
  db.exec(`pragma journal_mode = delete; pragma cache_size = -1000000; drop index unavez_keys_id; drop index unavez_keys_lookup;
    with recursive numbers (n) as (select 1 union all select n + 1 from numbers where n < ${count})
    ${insert("unhex('ff' || hex(randomblob(16)))", `x'${body}'`, 'numbers')}; ${indexes}`)
  db.close()
}

export async function fullStore(timing: Timing, count: number): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const [kind, name] of Object.entries(SQL_STORES) as [SqlKind, string][]) {
    const [empty, full] = [await startStore(kind), await startStore(kind)]
    await fill(kind, full.url, count)
    const stores = [await openStore(empty.url), await openStore(full.url)] as const
    let purged = 0
    const counted: Store = {
      ...stores[1],
      purge: async (limit) => {
        const removed = await stores[1].purge(limit)
        purged += removed
        return removed
      },
    }
    // An engine for each round, so that the purge runs in its own store's rounds and no others.
    const paying =
      (store: Store): Contender =>
      async (ms) => {
        const engine = engineOn(store, '10ms')
        return sample(IN_FLIGHT, { ms }, () => claimAndComplete(engine)).finally(() => engine.close())
      }
    const samples = await race(
      `${name}, new keys`,
      { 'empty at first': paying(stores[0]), 'full, and purging': paying(counted) },
      timing,
    )
    console.log(
      `\nThe purge removed ${Math.round(purged / (((timing.rounds + 1) * timing.roundMs) / 1000))} keys a second meanwhile.`,
    )
    verdicts.push(
      ratio(
        `${name} with ${count / 1e6} million keys, purging, against empty`,
        samples['full, and purging'],
        samples['empty at first'],
        0.7,
      ),
    )
    await Promise.all(stores.map((store) => store.close()))
    cleanUp()
  }
  return verdicts
}

/** With the indexes and the slack in pages. PostgreSQL is vacuumed at every 2% of growth, as the table asks of it. */
export async function bytesPerKey(): Promise<Verdict[]> {
  const sizes = {
    sqlite: async (url: string) => statSync(fileOf(url)).size,
    postgres: async (url: string) =>
      Number((await sql(url, "select pg_total_relation_size('unavez_keys') as size"))[0]?.size),
    redis: async (url: string) => Number(/used_memory:(\d+)/.exec(await redis(url, 'INFO', 'memory'))?.[1]),
  }
  const verdicts: Verdict[] = []
  for (const [kind, name] of Object.entries({ ...SQL_STORES, redis: 'Redis' }) as [keyof typeof sizes, string][]) {
    const { url } = await startStore(kind)
    const store = await openStore(url)
    const [engine, before] = [engineOn(store), await sizes[kind](url)]
    for (let step = 0; step < 50; step++) {
      await sample(IN_FLIGHT, { count: SIZED_KEYS / 50 }, () => claimAndComplete(engine))
      if (kind === 'postgres') await sql(url, 'vacuum unavez_keys')
    }
    await store.close()
    const bytes = Math.round(((await sizes[kind](url)) - before) / SIZED_KEYS) - RESPONSE_BYTES
    verdicts.push({
      measure: `${name}, bytes a key beyond its ${RESPONSE_BYTES}-byte response`,
      target: '≤ 250',
      measured: `${bytes}`,
      met: bytes <= 250,
    })
  }
  return verdicts
}
