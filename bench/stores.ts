import { randomUUID } from 'node:crypto'
import Database from 'better-sqlite3'
import pg from 'pg'
import { systemRuntime } from '../dist/engine/runtime.js'
import { lookupOf } from '../dist/engine/storage/filing.js'
import { openStore, type RowWrite, type Store } from '../dist/index.js'
import { packKey } from '../dist/stores/kit/packed-key.js'
import { startStore } from '../harness/stores.js'
import { type Contender, IN_FLIGHT, race, ratio, sample, type Timing, type Verdict } from './rounds.js'
import { CLAIM, claimAndComplete, engineOn, OUTCOME } from './rows.js'

export const SQL_STORES = { postgres: 'PostgreSQL', sqlite: 'SQLite' } as const
export type SqlKind = keyof typeof SQL_STORES

export const fileOf = (url: string): string => url.slice('sqlite:'.length)

export interface Steps {
  insert(row: RowWrite): Promise<{ written: boolean }>
  swap(row: RowWrite, expected: number): Promise<{ written: boolean }>
  close(): Promise<unknown>
}

const INSERT =
  'insert into unavez_keys (revision, open, claimed_at, written_at, kept_until, body, lookup, key, tenant) values ($1, $2, $3, $4, $5, $6, $7, $8, $9) on conflict do nothing'
const UPDATE =
  'update unavez_keys set revision = $1, open = $2, claimed_at = $3, written_at = $4, kept_until = $5, body = $6, lookup = $7 where key = $8 and tenant = $9 and revision = $10'

/** The baseline: the same table, rows and syncing, with one statement and one commit for each step. */
async function statementByStatement(kind: SqlKind): Promise<Steps> {
  const { url } = await startStore(kind)
  const valuesOf = (
    { revision, open, body, key, tenant, lifetime, lookups }: RowWrite,
    now = Date.now(),
  ): unknown[] => [revision, +open, now, now, now + lifetime, body, lookups?.[0] ?? null, packKey(key), tenant]
  if (kind === 'postgres') {
    const pool = new pg.Pool({ connectionString: url })
    const run = async (text: string, values: unknown[]): Promise<{ written: boolean }> => ({
      written: (await pool.query(text, values)).rowCount === 1,
    })
    return {
      insert: (row) => run(INSERT, valuesOf(row)),
      swap: (row, expected) => run(UPDATE, [...valuesOf(row), expected]),
      close: () => pool.end(),
    }
  }
  const db = new Database(fileOf(url)).exec('pragma synchronous = full; pragma secure_delete = fast')
  const [insert, update] = [INSERT, UPDATE].map((text) => db.prepare(text.replace(/\$\d+/g, '?')))
  return {
    insert: async (row) => ({ written: insert?.run(valuesOf(row)).changes === 1 }),
    swap: async (row, expected) => ({ written: update?.run(valuesOf(row), expected).changes === 1 }),
    close: async () => db.close(),
  }
}

export function writing(steps: Steps, inFlight: number): Contender {
  return (ms) =>
    sample(inFlight, { ms }, async () => {
      const key = randomUUID()
      const claimed = await steps.insert({ ...CLAIM, key })
      const completed = await steps.swap(
        { ...OUTCOME, key, lookups: [lookupOf(systemRuntime.uuid())], claimedAt: Date.now() },
        CLAIM.revision,
      )
      if (!claimed.written || !completed.written) throw new Error('A write was lost')
    })
}

export async function groupCommit(timing: Timing): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const [kind, name] of Object.entries(SQL_STORES) as [SqlKind, string][]) {
    for (const [inFlight, target] of [
      [IN_FLIGHT, 3],
      [1, 0.85],
    ] as const) {
      const fresh = async (): Promise<Store> => openStore((await startStore(kind)).url)
      const [baseline, store, underEngine] = [await statementByStatement(kind), await fresh(), await fresh()]
      const engine = engineOn(underEngine)
      const contenders = {
        'one statement a step': writing(baseline, inFlight),
        'the store': writing(store, inFlight),
        'the store, under the engine': (ms: number) => sample(inFlight, { ms }, () => claimAndComplete(engine)),
      }
      const samples = await race(`${name}, ${inFlight} in flight`, contenders, timing)
      verdicts.push(
        ratio(
          `${name}, ${inFlight} in flight, against one statement a step`,
          samples['the store'],
          samples['one statement a step'],
          target,
        ),
      )
      await Promise.all([engine, baseline, store, underEngine].map((one) => one.close()))
    }
  }
  return verdicts
}
