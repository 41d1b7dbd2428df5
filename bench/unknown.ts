import { randomUUID } from 'node:crypto'
import { createKeys, createOnce, openMemory, openStore, type RowWrite, type Store } from '../dist/index.js'
import { createMetrics } from '../dist/ops/console/index.js'
import { cleanUp } from '../harness/processes.js'
import { startStore } from '../harness/stores.js'
import { systemRuntime } from '../src/engine/runtime.js'
import { TENANT } from './payment.js'
import type { Verdict } from './rounds.js'

const STORES = { sqlite: 'SQLite', postgres: 'PostgreSQL', redis: 'Redis' } as const
const DAY = 86_400_000
const SWEEP_MS = 10_001
const ROUNDS = 5
const logger = { info() {}, warn() {}, error() {} }
const service = { tenant: TENANT, name: 'bench', reconcile: async () => undefined, logger }

/** The row that the engine writes for a key that ends as unknown. */
async function unknownRow(): Promise<RowWrite> {
  const memory = openMemory()
  const rows: RowWrite[] = []
  const swap: Store['swap'] = (row, expected) => memory.swap(rows[rows.push(row) - 1] as RowWrite, expected)
  const once = createOnce({ ...service, store: { ...memory, swap } })
  await once('key', {}, () => Promise.reject(new Error('no answer'))).catch(() => {})
  await once.close()
  return rows[0] as RowWrite
}

/** Keys claimed over the last 30 days, whose reconciler is next asked in an hour. */
async function fill(store: Store, count: number): Promise<void> {
  const [row, now] = [await unknownRow(), Date.now()]
  const due = { queue: row.due?.queue ?? '', inMs: 3_600_000 }
  for (let done = 0; done < count; done += 500) {
    const claimedAt = (index: number): number => now - Math.round(30 * DAY * (1 - (done + index) / count))
    const writes = Array.from({ length: Math.min(500, count - done) }, (_, index) => ({
      ...row,
      key: randomUUID(),
      claimedAt: claimedAt(index),
      due,
    }))
    await Promise.all(writes.map((write) => store.insert(write)))
  }
}

/** A service whose background jobs run when `sweep` is called, and at no other time. */
function sweptByHand(store: Store): { sweep(): Promise<void>; close(): Promise<void> } {
  const jobs: (() => void)[] = []
  let onJob = (): void => {}
  const after: typeof systemRuntime.after = (ms, call, background) => {
    if (ms !== SWEEP_MS) return systemRuntime.after(ms, call, background)
    jobs.push(call)
    onJob()
    return () => {}
  }
  const internal = { runtime: { ...systemRuntime, after } }
  const once = createOnce({ ...service, ...internal, store, sweepInterval: SWEEP_MS })
  const sweep = (): Promise<void> =>
    new Promise((resolve) => {
      const started = jobs.splice(0)
      onJob = () => void (jobs.length === started.length && resolve())
      for (const job of started) job()
    })
  return { sweep, close: () => once.close() }
}

async function costOf(work: () => Promise<unknown>): Promise<{ cpuMs: number; wallMs: number }> {
  const [before, startedAt] = [process.cpuUsage(), performance.now()]
  await work()
  const { user, system } = process.cpuUsage(before)
  return { cpuMs: Math.ceil((user + system) / 1000), wallMs: Math.ceil(performance.now() - startedAt) }
}

async function costliest(measure: string, work: () => Promise<unknown>): Promise<Verdict> {
  const costs = []
  while (costs.length < ROUNDS) costs.push(await costOf(work))
  const cpuMs = Math.max(...costs.map((cost) => cost.cpuMs))
  const wallMs = Math.max(...costs.map((cost) => cost.wallMs))
  console.log(`${measure}: ${costs.map((cost) => cost.cpuMs).join(', ')} ms of CPU`)
  return { measure, target: '< 100 ms of CPU', measured: `${cpuMs} ms, in ${wallMs} ms`, met: cpuMs < 100 }
}

export async function manyUnknown(count: number): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const [kind, name] of Object.entries(STORES) as [keyof typeof STORES, string][]) {
    const store = await openStore((await startStore(kind)).url)
    await fill(store, count)
    const registry = createMetrics({ watch: [], keys: createKeys({ store }) })
    const scrape = async (): Promise<void> => {
      const counted = /^unavez_unknown_keys (.*)$/m.exec(await registry.metrics())?.[1]
      if (Number(counted) !== count) throw new Error(`The scrape counted ${counted} of ${count} unknown keys`)
    }
    const { sweep, close } = sweptByHand(store)
    const { cpuMs } = await costOf(sweep)
    console.log(`\n${name}: the first sweep, which has the daily walk, took ${cpuMs} ms of CPU.`)
    const keys = `${name} with ${count.toLocaleString('en')} unknown keys`
    verdicts.push(
      await costliest(`${keys}, a scrape`, scrape),
      await costliest(`${keys}, a sweep with nothing due`, sweep),
    )
    await close()
    await store.close()
    cleanUp()
  }
  return verdicts
}
