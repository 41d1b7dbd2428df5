import { randomUUID } from 'node:crypto'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { sql, startPostgres } from '../../../harness/postgres.js'
import { until } from '../../../harness/processes.js'
import { has } from '../../../harness/programs.js'
import { openStore } from '../../../src/index.js'
import { latch } from '../../support/http.js'
import { failing, onceWith, settled } from '../../support/once.js'

describe.skipIf(!has('postgres'))('a step with a transaction', () => {
  let url
  let store
  beforeAll(async () => {
    url = (await startPostgres()).url
    await sql(url, 'create table orders (key text)')
    store = await openStore(url, { create: true })
  })
  afterAll(() => store.close())

  /** `run(then)` saves an order in a step, and calls `then` inside that step. */
  function ordering(options = {}) {
    const { once, info } = onceWith({ store, resumable: true, ...options })
    const key = randomUUID()
    const save = (then) => (step) =>
      step.transaction.query('insert into orders values ($1)', [key]).then(() => then(step))
    return {
      run: (then = () => 'saved') =>
        settled(once(key, {}, ({ step }) => step('order', save(then), { transaction: true }))),
      state: async () => (await info(key)).state,
      rows: async () => (await sql(url, 'select from orders where key = $1', [key])).length,
    }
  }

  test.each([
    ['throws', failing()],
    ['swallows an SQL error', ({ transaction }) => transaction.query('select 1/0').catch(() => 'saved')],
    ['returns what cannot be stored', () => new Response()],
  ])('that %s leaves no row and no doubt', async (_name, then) => {
    const { run, rows, state } = ordering()
    expect(await run(then)).toBeInstanceOf(Error)
    expect({ rows: await rows(), state: await state() }).toEqual({ rows: 0, state: 'released' })
    expect({ value: await run(), rows: await rows() }).toEqual({ value: 'saved', rows: 1 })
  })

  test('that says it had an effect elsewhere is in doubt', async () => {
    const { run, rows, state } = ordering()
    await run(({ setOutcome }) => setOutcome('unknown'))
    expect({ rows: await rows(), state: await state() }).toEqual({ rows: 0, state: 'unknown' })
  })

  test.each([
    ['went through', (transaction) => transaction.commit(), { first: 'saved', rows: 1 }],
    ['never arrived', async () => {}, { first: { retryable: true }, rows: 0 }],
  ])('whose commit %s, and was reported lost, is told truly', async (_name, instead, expected) => {
    const begin = async () => {
      const transaction = await store.begin()
      return { ...transaction, commit: () => instead(transaction).then(failing()) }
    }
    const { run, rows } = ordering({ store: { ...store, begin } })
    expect({ first: await run(), rows: await rows() }).toMatchObject(expected)
  })

  test('is rolled back at the timeout, and cannot commit afterwards', async () => {
    const { run, rows, state } = ordering({ timeout: 500 })
    const finish = latch()
    const first = run(() => finish)
    await until('it is released', async () => (await state()) === 'released')
    finish.open('saved')
    expect({ first: await first, rows: await rows() }).toMatchObject({ first: { retryable: true }, rows: 0 })
  })
})
