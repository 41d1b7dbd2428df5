/** Payments that take days: what waiting keys cost, how soon a signal is acted on, and a batch that is killed. */
import { randomInt, randomUUID } from 'node:crypto'
import { readFileSync, statSync, writeFileSync } from 'node:fs'
import { join } from 'node:path'
import { setTimeout as sleep } from 'node:timers/promises'
import { openMemory, openStore, type RowWrite, type Store } from '../dist/index.js'
import { cleanUp, Process, scratchFolder, until } from '../harness/processes.js'
import { startStore } from '../harness/stores.js'
import { checkoutOn, payrollOn, serviceOn } from './long-payments.js'
import type { Verdict } from './rounds.js'

const STORES = Object.entries({ sqlite: 'SQLite', postgres: 'PostgreSQL', redis: 'Redis' }) as [
  'sqlite' | 'postgres' | 'redis',
  string,
][]
const DAY = 86_400_000
/** Long enough for two sweeps, the first of which has the daily walk. */
const IDLE_SECONDS = 22
const SIGNALS = 20
const BACKLOG = 10_000
const AT_ONCE = 1000
const WAITS = { waits: true }

type Checkout = ReturnType<typeof checkoutOn>

const counted = (count: number): string => count.toLocaleString('en')

function startProcess(...args: string[]): Process {
  return new Process(process.execPath, ['--import', 'tsx', 'bench/long-payments-process.ts', ...args])
}

function peakMegabytes({ child }: Process): number {
  return Math.round(Number(/VmHWM:\s*(\d+)/.exec(readFileSync(`/proc/${child.pid}/status`, 'utf8'))?.[1]) / 1024)
}

async function inGroups(count: number, call: (index: number) => Promise<unknown>): Promise<void> {
  for (let done = 0; done < count; done += AT_ONCE)
    await Promise.all(Array.from({ length: Math.min(AT_ONCE, count - done) }, (_, index) => call(done + index)))
}

async function startWaiting(checkout: Checkout): Promise<string> {
  const key = randomUUID()
  await checkout(key, WAITS).catch((error) => error.waiting || Promise.reject(error))
  return key
}

/** Copies of the row that the engine writes for a waiting key, claimed over the last 30 days. */
async function fill(store: Store, count: number): Promise<void> {
  const [memory, rows, now] = [openMemory(), [] as RowWrite[], Date.now()]
  const swap: Store['swap'] = (row, expected) => memory.swap(rows[rows.push(row) - 1] as RowWrite, expected)
  await startWaiting(checkoutOn(serviceOn({ ...memory, swap }, { background: false })))
  const row = rows.at(-1) as RowWrite
  // Each id has a number of its own, and so has each copy. A number that a second key shares is no id's.
  await startWaiting(checkoutOn(serviceOn({ ...memory, swap }, { background: false })))
  const shared = new Set(rows.at(-1)?.lookups)
  await inGroups(count, (index) =>
    store.insert({
      ...row,
      key: `order-${index}`,
      claimedAt: now - Math.round(30 * DAY * (1 - index / count)),
      lookups: row.lookups?.map((lookup, at) => (shared.has(lookup) ? lookup : at * 2 ** 26 + index)),
    }),
  )
  const last = await checkoutOn(serviceOn(store, { background: false })).get(`order-${count - 1}`)
  if (last?.state !== 'waiting') throw new Error(`A copied key is ${last?.state}, and not waiting`)
}

async function idleCost(url: string): Promise<{ cpuMs: number; calls: number; rows: number; megabytes: number }> {
  const idle = startProcess(url, 'idle', `${IDLE_SECONDS}`)
  const cost = { ...JSON.parse(await idle.printed(/cost (\{.*\})/)), megabytes: peakMegabytes(idle) }
  await idle.kill()
  return cost
}

/** `wentOnAt` gives the time at which the step after the wait began. */
async function signalTimes(
  measure: string,
  checkout: Checkout,
  wentOnAt: (key: string) => Promise<number>,
): Promise<Verdict> {
  const times: number[] = []
  while (times.length < SIGNALS) {
    const key = await startWaiting(checkout)
    // A signal may come at any point between two polls.
    await sleep(randomInt(500))
    const sentAt = Date.now()
    await checkout.signal(key, 'result', 'paid')
    times.push((await wentOnAt(key)) - sentAt)
  }
  const [median, worst] = [times.sort((a, b) => a - b)[SIGNALS / 2], Math.max(...times)]
  return { measure, target: '≤ 1000 ms', measured: `${median} ms, at worst ${worst}`, met: worst <= 1000 }
}

async function signals(name: string, url: string, store: Store): Promise<Verdict[]> {
  const measure = `${name}, from a signal to the next step`
  const resumed = new Map<string, number>()
  const once = serviceOn(store)
  const own = checkoutOn(once, (key) => resumed.set(key, Date.now()))
  const same = await signalTimes(`${measure}, in one process`, own, (key) =>
    until('it goes on', () => resumed.get(key)),
  )
  await once.close()

  const sender = checkoutOn(serviceOn(store, { background: false }))
  const worker = startProcess(url, 'resume')
  await worker.printed(/ready/)
  const wentOnAt = async (key: string): Promise<number> =>
    Number(await worker.printed(new RegExp(`${key} went on at (\\d+)\\.`)))
  const other = await signalTimes(`${measure}, in another`, sender, wentOnAt)
  await inGroups(BACKLOG, (index) => sender.start(`queued-${index}`, { waits: false }))
  const beside = await signalTimes(`${measure}, in another, behind ${counted(BACKLOG)} queued keys`, sender, wentOnAt)
  if ((await sender.get(`queued-${BACKLOG - 1}`))?.state !== 'paused') throw new Error('The backlog was too short')
  await worker.kill()
  return [same, other, beside]
}

export async function manyWaiting(count: number): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  for (const [kind, name] of STORES) {
    const [empty, full] = [await startStore(kind), await startStore(kind)]
    const store = await openStore(full.url)
    await fill(store, count)
    const [none, many] = await Promise.all([idleCost(empty.url), idleCost(full.url)])
    const [withNone, withMany] = [none, many].map(
      ({ cpuMs, calls, rows, megabytes }) => `${cpuMs} ms of CPU, ${calls} calls, ${rows} rows, ${megabytes} MB`,
    )
    // Two idle processes differ by this much anyway.
    const isSame = many.cpuMs <= 1.25 * none.cpuMs + 20 && many.megabytes <= none.megabytes + 10
    verdicts.push(
      {
        measure: `${name}, ${IDLE_SECONDS} s of an idle process with ${counted(count)} waiting keys`,
        target: `as with none: ${withNone}`,
        measured: `${withMany}`,
        met: isSame && many.calls <= none.calls + 2 && many.rows === none.rows,
      },
      ...(await signals(name, full.url, store)),
    )
    await store.close()
    cleanUp()
  }
  return verdicts
}

/** It throws unless each item was paid once. The time of a killed batch includes its lease and the next process's start. */
async function runBatch(url: string, count: number, isKilled: boolean): Promise<{ ms: number; megabytes: number }> {
  const [file, key] = [join(scratchFolder(), 'payments'), randomUUID()]
  writeFileSync(file, '')
  const start = (): Process => startProcess(url, 'payroll', file, key, `${count}`)
  let worker = start()
  const startedAt = Number(await worker.printed(/started at (\d+)\./))
  let megabytes = 0
  if (isKilled) {
    const lineBytes = `${key}-${count - 1} 125000\n`.length
    await until('half are paid', () => statSync(file).size >= (lineBytes * count) / 2, 300_000)
    megabytes = peakMegabytes(worker)
    await worker.kill()
    worker = start()
  }
  const finishedAt = await until('it ends', () => /finished at (\d+)\./.exec(worker.output)?.[1], 600_000)
  megabytes = Math.max(megabytes, peakMegabytes(worker))
  await worker.kill()

  const store = await openStore(url)
  const progress = await payrollOn(serviceOn(store, { background: false }), file).get(key)
  await store.close()
  const lines = readFileSync(file, 'utf8').trimEnd().split('\n')
  if (lines.length !== count || new Set(lines).size !== count || progress?.value !== count)
    throw new Error(
      `Of ${count} items, ${new Set(lines).size} got ${lines.length} payments, and ${progress?.value} ended`,
    )
  return { ms: Number(finishedAt) - startedAt, megabytes }
}

export async function killedBatch(count: number): Promise<Verdict[]> {
  const verdicts: Verdict[] = []
  const tenth = Math.ceil(count / 10)
  for (const [kind, name] of STORES) {
    const { url } = await startStore(kind)
    for (const isKilled of [false, true]) {
      const [small, large] = [await runBatch(url, tenth, isKilled), await runBatch(url, count, isKilled)]
      const batch = `${name}, a batch of ${counted(count)}${isKilled ? ' that is killed half-way' : ''}`
      verdicts.push(
        {
          measure: `${batch}, against one of ${counted(tenth)}`,
          target: '≤ 12×',
          measured: `${(large.ms / small.ms).toFixed(1)}×: ${counted(large.ms)} and ${counted(small.ms)} ms`,
          met: large.ms <= 12 * small.ms,
        },
        {
          measure: `${batch}, each paid once: peak memory`,
          target: '< 300 MB',
          measured: `${large.megabytes} MB`,
          met: large.megabytes < 300,
        },
      )
    }
    cleanUp()
  }
  return verdicts
}
