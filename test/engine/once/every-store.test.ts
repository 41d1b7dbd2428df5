/** The calls of a defined operation, on each real store. The other files here try them in depth, in memory. */
import { randomBytes } from 'node:crypto'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { mysql } from '../../../harness/mysql.js'
import { sql } from '../../../harness/postgres.js'
import { cleanUp, until } from '../../../harness/processes.js'
import { ALL_STORE_KINDS, isInstalled, startStore } from '../../../harness/stores.js'
import { openStore } from '../../../src/index.js'
import { guarded } from '../../support/guarded.js'
import { silent } from '../../support/http.js'
import { quickOn } from '../../support/long.js'
import { failure } from '../../support/once.js'
import { checkoutOn } from '../../support/shop-orders.js'

const tenant = 'shop'
const secrets = [randomBytes(32).toString('hex')]

for (const kind of ALL_STORE_KINDS) {
  describe.skipIf(!isInstalled(kind))(kind, quickOn(['sqlite', 'postgres', 'redis'], kind), () => {
    const query = { postgres: sql, mysql, mariadb: mysql }[kind]
    let url
    let store
    beforeAll(async () => {
      url = (await startStore(kind)).url
      store = await openStore(url, { logger: silent })
    })
    afterAll(() => store?.close().then(cleanUp))

    /** A process whose route hands over to the checkout. */
    function shop() {
      const world = guarded(
        { store, secrets, sweepInterval: 50 },
        async ({ handOver }) => Response.json(await handOver(made.checkout, {})),
        { resumable: true },
      )
      const made = checkoutOn(world.guard)
      const reaches = (key, state) => until(`${key} is ${state}`, async () => (await world.info(key))?.state === state)
      return { ...world, ...made, reaches }
    }

    test('hands over, waits, is found by its ids, and goes on at a signal', async () => {
      const { send, guard, checkout, effects, ids, runs, reaches, keys } = shop()
      expect((await send('paid')).json).toEqual({
        state: 'waiting',
        meanwhile: { approveAt: 'charge_2' },
        started: true,
      })
      async function expectFound() {
        const found = await Promise.all([ids.charge, 'charge_2', runs[0], 'charge_3'].map((id) => guard.find(id)))
        const key = { tenant, key: 'paid' }
        expect(found).toEqual([{ ...key, step: 'charge' }, { ...key, step: 'charge' }, key, undefined])
      }
      const signal = (name) => checkout.signal('paid', name, 'paid', { tenant, id: ids.charge })
      await expectFound()
      expect(await signal('result')).toBe('delivered')
      await reaches('paid', 'completed')
      for (const replayed of [false, true])
        expect(await send('paid')).toMatchObject({ json: { value: { charge: 'charge_2' } }, replayed })
      await expectFound()
      expect([await signal('result'), await signal('other')]).toEqual(['duplicate', 'late'])
      expect((await keys.list({ contradicted: true })).keys).toMatchObject([{ key: 'paid' }])
      expect(effects).toEqual(['reserve', 'charge', 'transfer'])
    })

    test('a cancel undoes the steps in reverse order', async () => {
      const { send, checkout, effects, reaches } = shop()
      await send('withdrawn')
      await checkout.cancel('withdrawn', { tenant, reason: 'Out of stock' })
      await reaches('withdrawn', 'cancelled')
      expect((await send('withdrawn')).json).toEqual({ state: 'cancelled', reason: 'Out of stock', started: false })
      expect(effects).toEqual(['reserve', 'charge', 'refund', 'release reserve_1'])
    })

    test.runIf(query)("an undo's transaction commits with it, and is rolled back if it throws", async () => {
      const { guard, reaches } = shop()
      await query(url, 'create table entries (amount int)')
      const tries = []
      const enter = (transaction, amount) => transaction.query(`insert into entries values (${amount})`)
      async function work({ transaction, value, id }) {
        await enter(transaction, -value)
        if (tries.push(id) === 1) throw failure()
      }
      const hold = guard.define(
        'hold',
        async (amount, { step, waitFor, cancel }) => {
          await step('debit', ({ transaction }) => enter(transaction, amount).then(() => amount), {
            transaction: true,
            undo: { transaction: true, work },
          })
          return (await waitFor('approved', { timeout: 50 })) ?? cancel('Nobody approved it')
        },
        { backoff: 1 },
      )
      await hold.start('expired', 70, { tenant })
      await reaches('expired', 'cancelled')
      expect(await query(url, 'select amount from entries order by amount')).toEqual([{ amount: -70 }, { amount: 70 }])
      expect(tries).toEqual([tries[0], tries[0]])
    })

    test('a batch pays each item once, and gives their ends in order', async () => {
      const { guard, reaches, info } = shop()
      const paid = []
      const payout = guard.define('payout', (amount, { step, cancel }) =>
        amount < 0 ? cancel('No such account') : step('send', () => paid.push(amount) && amount),
      )
      const payroll = guard.define('payroll', (items, { each }) => each('all', payout, items))
      await payout('item-0', 1, { tenant })
      await payout('item-1', 5, { tenant })
      const items = [1, 2, -3, 4].map((input, at) => ({ key: `item-${at}`, input }))
      await payroll.start('payroll', items, { tenant })
      await reaches('payroll', 'completed')
      expect((await payroll.get('payroll', { tenant })).value).toEqual([
        { state: 'completed', value: 1 },
        { state: 'refused' },
        { state: 'cancelled', reason: 'No such account' },
        { state: 'completed', value: 4 },
      ])
      expect([paid, (await info('item-3')).batches]).toEqual([[1, 5, 4], []])
    })

    test('an open key goes on under its own version, in a process that has a newer one', async () => {
      const version =
        (number) =>
        (_input, { waitFor }) =>
          waitFor('go', { timeout: '1d' }).then(() => number)
      const old = shop()
      await expect(old.guard.define('job', version(1))('older', {}, { tenant })).rejects.toMatchObject({
        waiting: true,
      })
      await old.guard.close()

      const { guard, reaches } = shop()
      guard.define('job', version(1))
      const job = guard.define('job', version(2), { version: 2 })
      for (const key of ['older', 'newer']) await job.signal(key, 'go', true, { tenant })
      await reaches('older', 'completed')
      expect([await job('older', {}, { tenant }), await job('newer', {}, { tenant })]).toEqual([1, 2])
    })
  })
}
