/** Work that writes nothing through its transaction: by mistake, or because it has nothing to write. */
import { randomUUID } from 'node:crypto'
import express from 'express'
import createError from 'http-errors'
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { sql, startPostgres } from '../../../harness/postgres.js'
import { until } from '../../../harness/processes.js'
import { has } from '../../../harness/programs.js'
import { idempotent } from '../../../src/adapters/express.js'
import { createGuard, createKeys, openStore } from '../../../src/index.js'
import { latch, post, serve, silent } from '../../support/http.js'
import { failing, failure, onceWith, settled } from '../../support/once.js'

describe.skipIf(!has('postgres'))('with nothing written through its transaction', () => {
  let url
  let store
  beforeAll(async () => {
    url = (await startPostgres()).url
    await sql(url, 'create table credits (key text)')
    store = await openStore(url, { create: true })
  })
  afterAll(() => store.close())

  const read = ({ transaction }) => transaction.query('select 1').then(() => 'read')
  const write = ({ transaction }) => transaction.query("insert into credits values ('k')").then(() => 'written')
  const classifyError = (error) => error.code === 'INVALID'

  describe.each(['a call', 'a step'])('%s', (way) => {
    function calling(options = {}) {
      const warnings = []
      const logger = { ...silent, warn: (_fields, message) => warnings.push(message) }
      const { once, info, faults } = onceWith({ store, logger, ...options })
      const own = { transaction: true, classifyError }
      const call = (key, work) =>
        way === 'a call'
          ? once(key, {}, work, own)
          : once(key, {}, ({ step }) => step('credit', work, own), { resumable: true })
      return {
        call: (key, work) => settled(call(key, work)),
        state: async (key) => (await info(key)).state,
        faults: () => faults('transaction').length,
        warnings: () => warnings.filter((message) => message.includes('written nothing')).length,
      }
    }

    test.each([
      ['only reads', read, 'completed'],
      ['rejects its input at once', failing(), 'released'],
      ['throws what classifyError knows', (context) => read(context).then(failing('INVALID')), 'released'],
      [
        'says that it had no effect',
        (context) => read(context).then(() => context.setOutcome('not-executed')),
        undefined,
      ],
      [
        'fails at its first statement',
        ({ transaction }) => transaction.query('insert into nowhere values (1)'),
        'released',
      ],
      ['throws after a wait', (context) => read(context).then(failing()), 'unknown'],
    ])('that %s', async (_name, work, wanted = way === 'a call' ? 'released' : 'completed') => {
      const [{ call, state, faults }, key] = [calling(), randomUUID()]
      await call(key, work)
      const found = { state: await state(key), faults: faults() }
      expect(found).toEqual({ state: wanted, faults: wanted === 'unknown' ? 1 : 0 })
    })

    test('that times out is held, whatever it says later', async () => {
      const [{ call, state }, key, finish] = [calling({ timeout: 500 }), randomUUID(), latch()]
      const first = call(key, () => finish)
      await until('it has timed out', async () => ['unknown', 'released'].includes(await state(key)))
      finish.open('late')
      const found = { first: await first, state: await state(key) }
      expect(found).toMatchObject({ first: { code: 'IDEMPOTENCY_CONFLICT' }, state: 'unknown' })
    })

    test('whose commit fails is held', async () => {
      const begin = async () => ({ ...(await store.begin()), commit: failing() })
      const [{ call, state }, key] = [calling({ store: { ...store, begin } }), randomUUID()]
      const found = { first: await call(key, read), state: await state(key) }
      expect(found).toMatchObject({ first: { code: 'IDEMPOTENCY_CONFLICT' }, state: 'unknown' })
    })

    test('is warned of once, and never after it has written', async () => {
      const [suspect, writer, key] = [calling(), calling(), randomUUID()]
      for (const work of [read, read]) await suspect.call(randomUUID(), work)
      for (const work of [write, read]) await writer.call(randomUUID(), work)
      // A suspect that does write has its proof like any other.
      await suspect.call(key, (context) => write(context).then(failing()))
      const found = { suspect: suspect.warnings(), writer: writer.warnings(), state: await suspect.state(key) }
      expect(found).toEqual({ suspect: 1, writer: 0, state: 'released' })
    })
  })

  test("a suspect's thrown 4xx commits nothing if its transaction cannot say whether it wrote", async () => {
    let isStuck = false
    const begin = async () => ({ ...(await store.begin()), ...(isStuck && { inspect: failing() }) })
    const [guard, key] = [createGuard({ store: { ...store, begin }, logger: silent }), randomUUID()]
    onTestFinished(() => guard.close())
    async function handler(req, res) {
      const transaction = guard.transactionOf(req)
      if (!isStuck) return transaction.query('select 1').then(() => res.end())
      await transaction.query('insert into credits values ($1)', [key])
      throw createError(404)
    }
    const app = express().post('/', express.json(), idempotent(guard, { tenant: 'shop', transaction: true }, handler))
    const served = await serve(app)
    await post(served.url, randomUUID())
    isStuck = true
    await post(served.url, key)
    const rows = await sql(url, 'select from credits where key = $1', [key])
    const { state } = await createKeys({ store }).get({ tenant: 'shop', key })
    expect({ rows: rows.length, state }).toEqual({ rows: 0, state: 'unknown' })
  })

  const after = (then) => (operation, res) => read(operation).then(() => then(res))

  test.each([
    ['rejects its input at once', failing(), { status: 500, state: 'released' }],
    ['answers 422', after((res) => res.status(422).end()), { status: 422, state: 'completed' }],
    ['answers 429', after((res) => res.status(429).end()), { status: 429, state: 'released' }],
    ['throws a 404', after(() => Promise.reject(createError(404))), { status: 404, state: 'completed' }],
    ['answers 502', after((res) => res.status(502).end()), { status: 502, state: 'unknown' }],
    ['throws after a wait', after(() => Promise.reject(failure())), { status: 500, state: 'unknown' }],
  ])('an Express route that %s', async (_name, handle, wanted) => {
    const [guard, key] = [createGuard({ store, logger: silent }), randomUUID()]
    onTestFinished(() => guard.close())
    const handler = (req, res) => handle(guard.operationOf(req), res)
    const app = express().post('/', express.json(), idempotent(guard, { tenant: 'shop', transaction: true }, handler))
    const { status } = await post((await serve(app)).url, key)
    const { state } = await createKeys({ store }).get({ tenant: 'shop', key })
    expect({ status, state }).toEqual(wanted)
  })
})
