/** The sections that call the library, in this process, on PostgreSQL. */
import assert from 'node:assert/strict'
import { randomUUID } from 'node:crypto'
import { EventEmitter, once as eventOf } from 'node:events'
import { setTimeout as pause } from 'node:timers/promises'
import pg from 'pg'
import { createOnce, type DefinedOperation, type Once, openStore, type Step } from '../../dist/index.js'
import { sql } from '../../harness/postgres.js'
import { Process } from '../../harness/processes.js'
import { startStore } from '../../harness/stores.js'
import type { App } from '../../test/fixtures/orm/app.js'
import { TENANT } from '../payment.js'
import { sample } from '../rounds.js'
import { itemsOf, LINES, lineOf } from './inputs.js'
import { calling, compare, logger, type Row, type Section, type Trial } from './table.js'

const SMALL = [lineOf(0)]
const MEDIUM = itemsOf(lineOf, 10_000)
const WORK_MS = 5
/** Where a baseline keeps its keys, as somebody would without unavez. */
const OWN_KEYS = 'create table own_keys (key text primary key, value text)'

interface Service {
  readonly once: Once
  readonly url: string
  /** Begins a key, and gives its value once the background has completed it. */
  finished<Input, Value>(
    operation: DefinedOperation<Input, Value>,
    begin: (key: string) => Promise<unknown>,
  ): Promise<unknown>
}

const onService =
  (section: (service: Service, roundMs: number) => Promise<void>): Section =>
  async (roundMs) => {
    const { url } = await startStore('postgres')
    const store = await openStore(url)
    const once = createOnce({ store, tenant: TENANT, logger })
    const ends = new EventEmitter().setMaxListeners(0)
    once.subscribe((event) => event.type === 'finished' && event.outcome === 'executed' && ends.emit(event.key))
    const finished: Service['finished'] = async (operation, begin) => {
      const key = randomUUID()
      await Promise.all([eventOf(ends, key), begin(key)])
      const progress = await operation.get(key)
      assert.equal(progress?.state, 'completed')
      return progress.value
    }
    await section({ once, url, finished }, roundMs)
    await once.close()
    await store.close()
  }

const giving = (expected: unknown, call: (key: string) => Promise<unknown>): Trial =>
  calling(async () => assert.equal(await call(randomUUID()), expected))

export const once = onService(async ({ once, url }, roundMs) => {
  const pool = new pg.Pool({ connectionString: url })
  await pool.query(OWN_KEYS)
  const insertAndUpdate = async (key: string, value: object[]): Promise<number> => {
    await pool.query('insert into own_keys values ($1)', [key])
    await pool.query('update own_keys set value = $2 where key = $1', [key, JSON.stringify(value)])
    return value.length
  }
  const select = async (key: string): Promise<number> =>
    JSON.parse((await pool.query('select value from own_keys where key = $1', [key])).rows[0].value).length

  for (const [size, value] of [
    ['', SMALL],
    [', large input and value', LINES],
  ] as const) {
    const [known, reference] = [randomUUID(), randomUUID()]
    const call = async (key: string): Promise<number> => (await once(key, value, () => value)).length
    const defined = once.define(known, async (_: null, { step }) =>
      step('pay', () => value, { reference: () => reference }),
    )
    await Promise.all([insertAndUpdate(known, value), call(known), defined(reference, null)])
    const get = async (): Promise<unknown> => ((await defined.get(reference)) as { value: object[] }).value.length
    const read = giving(value.length, () => select(known))
    const rows: Row[] = [
      [
        `\`once\`${size}`,
        giving(value.length, call),
        'an insert and an update',
        giving(value.length, (key) => insertAndUpdate(key, value)),
      ],
      [`\`once\`, replayed${size}`, giving(value.length, () => call(known)), 'a select', read],
      [`\`get\`${size && ', large value'}`, giving(value.length, get), 'a select', read],
    ]
    if (!size) rows.push(['`find`', giving(reference, async () => (await once.find(reference))?.key), 'a select', read])
    await compare(rows, roundMs, { warmUpMs: 4 * roundMs })
  }

  // A second service on its own connections knows as little of the first as another process would.
  const store = await openStore(url)
  const other = createOnce({ store, tenant: TENANT, logger })
  const duplicated = (second: Once): Trial =>
    giving('first', async (key) => {
      let duplicate: Promise<string> | undefined
      await once(key, {}, async () => {
        duplicate = second(key, {}, () => 'second')
        return pause(WORK_MS, 'first')
      })
      return duplicate
    })
  const alone = giving('first', (key) => once(key, {}, () => pause(WORK_MS, 'first')))
  await compare(
    [
      [`A duplicate of ${WORK_MS} ms of work`, duplicated(once), 'the first call', alone],
      ['The same, in another process', duplicated(other), 'the first call', alone],
    ],
    roundMs,
  )
  await Promise.all([other.close(), pool.end()])
  await store.close()
})

async function takeSteps(step: Step, count: number, value: object[]): Promise<number> {
  let items = 0
  for (let at = 0; at < count; at++) items += (await step(`step-${at}`, () => value)).length
  return items
}

export const steps = onService(async ({ once, finished }, roundMs) => {
  const stepping = (count: number, value: object[]): Trial =>
    giving(count * value.length, (key) =>
      once(key, {}, ({ step }) => takeSteps(step, count, value), { resumable: true }),
    )
  const plain = (value: object[]): Trial =>
    giving(value.length, async (key) => (await once(key, {}, () => value)).length)
  const [three, ten] = [stepping(3, SMALL), stepping(10, SMALL)]

  const defined = once.define('three', (_: null, { step }) => takeSteps(step, 3, SMALL))
  const undone = once.define('undone', async (_: null, { step, cancel }) => {
    for (const name of ['a', 'b', 'c']) await step(name, () => SMALL, { undo: () => {} })
    return cancel('declined')
  })
  const waiting = once.define('waiting', async (count: number, { step, waitFor }) => {
    let sum = 0
    for (let at = 0; at < count; at++) {
      await step(`ask-${at}`, () => {})
      sum += (await waitFor<number>(`answer-${at}`, { timeout: '1d' })) ?? 0
    }
    return sum
  })
  // Each signal is sent once its wait has begun.
  const waits = new EventEmitter().setMaxListeners(0)
  once.subscribe((event) => event.type === 'finished' && event.outcome === 'waiting' && waits.emit(event.key))
  const signalled = (count: number): Trial =>
    giving(count, () =>
      finished(waiting, async (key) => {
        await Promise.all([eventOf(waits, key), waiting.start(key, count)])
        for (let at = 0; at < count; at++)
          await Promise.all([at + 1 < count && eventOf(waits, key), waiting.signal(key, `answer-${at}`, 1)])
      }),
    )
  const sleeping = once.define('sleeping', (_: null, { sleep }) => sleep('a while', 100))
  const called = giving(3, (key) => defined(key, null))
  const oneWait = signalled(1)

  await compare(
    [
      ['3 steps', three, '4 × `once`', plain(SMALL), 4],
      ['3 steps with large values', stepping(3, LINES), '3 × `once` with one', plain(LINES), 3],
      ['100 steps', stepping(100, SMALL), '10 × 10 steps', ten, 10],
      ['90 steps with 10 kB values', stepping(90, MEDIUM), '10 × 9 such steps', stepping(9, MEDIUM), 10],
      ['A defined operation of 3 steps', called, '3 steps', three],
      ['The same, by `start`', giving(3, () => finished(defined, (key) => defined.start(key, null))), 'a call', called],
      [
        '3 steps and their undos',
        giving('IDEMPOTENCY_CANCELLED', (key) => undone(key, null).catch(({ code }) => code)),
        '6 steps',
        stepping(6, SMALL),
      ],
      ['A step, a wait and its signal', oneWait, '3 steps', three],
      ['20 such waits', signalled(20), '20 × one', oneWait, 20],
      [
        'A `sleep` of 100 ms',
        giving(undefined, () => finished(sleeping, (key) => sleeping.start(key, null))),
        'a timer',
        calling(() => pause(100)),
      ],
    ],
    roundMs,
  )
})

export const batches = onService(async ({ once, finished }, roundMs) => {
  const pay = once.define('pay', (amount: number, { step }) => step('send', () => amount))
  const payroll = once.define('payroll', async (count: number, { key, each }) => {
    const items = Array.from({ length: count }, (_, at) => ({ key: `${key}-${at}`, input: 1 }))
    return (await each('pay all', pay, items)).filter((item) => item.state === 'completed' && item.value === 1).length
  })
  const rowFor = (count: number): Row => [
    `A batch of ${count.toLocaleString('en')}`,
    giving(count, () => finished(payroll, (key) => payroll.start(key, count))),
    'as many calls, 8 at once',
    async () => {
      const calls = await sample(8, { count }, async () => assert.equal(await pay(randomUUID(), 1), 1))
      return { ...calls, perSecond: calls.perSecond / count }
    },
  ]
  await compare([rowFor(10), rowFor(200)], roundMs, { crowds: [1] })
  await compare([rowFor(2000)], roundMs, { crowds: [1], warmUpMs: 0 })
})

const ORMS = { pg: 'pg', Drizzle: 'drizzle', Kysely: 'kysely', Prisma: 'prisma', 'postgres.js': 'postgres-js' }

/** The applications are those of the tests. */
export const orms: Section = async (roundMs) => {
  const { url } = await startStore('postgres')
  await sql(url, `create table credits (id serial, key text); ${OWN_KEYS}`)
  // Naming an engine that exists keeps Prisma from downloading one, which it does not need here.
  const env = {
    CHECKPOINT_DISABLE: '1',
    PRISMA_HIDE_UPDATE_MESSAGE: '1',
    PRISMA_SCHEMA_ENGINE_BINARY: process.execPath,
  }
  const generate = ['node_modules/prisma/build/index.js', 'generate', '--schema', 'test/fixtures/orm/schema.prisma']
  await new Process(process.execPath, generate, { env }).printed(/Generated/)

  for (const [name, file] of Object.entries(ORMS)) {
    const app: App<unknown> = await (await import(`../../test/fixtures/orm/${file}.js`)).open(url)
    const once = createOnce({ store: app.store, tenant: TENANT, transaction: true, logger })
    let calls = 0
    const credit = calling(() =>
      once(`${name}-${calls++}`, {}, async ({ transaction }) => void (await app.credit(name, transaction))),
    )
    const byHand = calling(async () => {
      const key = randomUUID()
      await app.raw(`insert into own_keys values ('${key}')`)
      await app.credit('by hand')
      await app.raw(`update own_keys set value = 'done' where key = '${key}'`)
    })
    const row: Row = [`A transaction, ${name}`, credit, 'its insert, between two writes', byHand]
    await compare([row], roundMs, { warmUpMs: 4 * roundMs })
    assert.equal((await sql(url, 'select from credits where key = $1', [name])).length, calls)
    await once.close()
    await app.close()
  }
}
