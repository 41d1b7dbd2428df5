// Search, erasing and verdicts, through the admin API, on each kind of database server.
import { afterAll, beforeAll, describe, expect, onTestFinished, test } from 'vitest'
import { cleanUp, until } from '../../../harness/processes.js'
import { isInstalled, startStore } from '../../../harness/stores.js'
import { createOnce, openStore } from '../../../src/index.js'
import { startAdmin } from '../../../src/ops/console/index.js'
import { guarded } from '../../support/guarded.js'
import { latch, silent } from '../../support/http.js'
import { LONG } from '../../support/long.js'
import { failing, settled } from '../../support/once.js'
import { checkoutOn } from '../../support/shop-orders.js'

const token = 'a-token-for-these-tests'
const ANA = { by: 'Ana', reason: 'The bank says so' }
const PAID = { outcome: 'executed', response: { status: 201, body: '{"paid":true}' } }

for (const kind of ['postgres', 'mysql', 'mongodb', 'redis'] as const) {
  describe.skipIf(!isInstalled(kind))(kind, LONG, () => {
    let store
    let admin
    beforeAll(async () => {
      store = await openStore((await startStore(kind)).url, { logger: silent })
      admin = await startAdmin({ store, token, port: 0, logger: silent })
    })
    afterAll(async () => {
      await admin.close()
      await store.close().then(cleanUp)
    })

    async function api(path, body?) {
      const sent = body && { method: 'POST', body: JSON.stringify({ ...ANA, ...body }) }
      return (
        await fetch(`${admin.url}/api/${path}`, { headers: { authorization: `Bearer ${token}` }, ...sent })
      ).json()
    }

    /** In small pages, so that each of the store's cursors is used. */
    async function found(query) {
      const names = []
      let after: string | undefined
      do {
        const page = await api(`keys?${new URLSearchParams({ ...query, limit: '7', ...(after && { after }) })}`)
        expect(page).toMatchObject({ unreadable: [] })
        names.push(...page.keys.map(({ key }) => key))
        after = page.next
      } while (after)
      return names
    }

    /** Each request ends as its headers say. */
    function service(tenant, options = {}) {
      const answer = (_operation, _runs, { headers }) =>
        new Response(headers.get('text').repeat(Number(headers.get('times'))), {
          status: Number(headers.get('status')),
        })
      const made = guarded({ store, ...options }, answer, { tenant, labels: (_request, json) => json })
      const pay = (key, status, { labels = {}, path = '/pay', text = 'own', times = 1 } = {}) =>
        made.send(key, JSON.stringify(labels), { status, text, times }, path)
      return { ...made, pay }
    }

    function onceFor(tenant) {
      const once = createOnce({ store, tenant, logger: silent, sweepInterval: 20 })
      onTestFinished(() => once.close())
      return once
    }

    /** Of every row that the store would still give, notes too. */
    async function bodies() {
      const all = []
      let after: string | undefined
      do {
        const page = await store.list({ after, limit: 50 })
        all.push(...page.rows.map(({ body }) => Buffer.from(body)))
        after = page.next
      } while (after !== undefined)
      return all
    }
    const isAnywhere = async (text) => (await bodies()).some((body) => body.includes(text))
    /** A large response is encrypted, so only its size gives it away. Each of these has three parts. */
    const largeParts = async () => (await bodies()).filter(({ length }) => length > 10_000).length

    test('finds keys by each thing that a person may have, in any state', async () => {
      const { pay } = service('finder')
      const once = onceFor('finder')
      const uuid = crypto.randomUUID()
      const labelled = Array.from({ length: 30 }, (_, index) => `labelled-${index}`)
      await Promise.all(
        labelled.map((key, index) => pay(key, [201, 503, 429][index % 3], { labels: { amount: '100' } })),
      )
      await pay('100', 201)
      await pay(uuid, 201, { path: '/orders/77881/pay' })
      await pay('Pay_50%', 201, { labels: { payer: 'Peña 🙂' } })
      await pay('PayX50Y', 201)
      await service('neighbour').pay('elsewhere', 201, { labels: { amount: '100' } })
      const { checkout, ids } = checkoutOn(once)
      await settled(checkout('clave ñ', {}))
      const [started, ending] = [latch(), latch()]
      const running = once('running', {}, () => started.open() ?? ending, { labels: { amount: '100' } })
      await started

      const tenant = 'finder'
      const [first, ...others] = await found({ tenant, exact: '"100"' })
      expect({ first, others: others.sort() }).toEqual({ first: '100', others: [...labelled, 'running'].sort() })
      const searches = [
        [{ exact: uuid.toUpperCase().replaceAll('-', '') }, [uuid]],
        [{ exact: 'payer = PEÑA 🙂' }, ['Pay_50%']],
        [{ exact: 'clave ñ' }, ['clave ñ']],
        [{ exact: ids.reserve.toUpperCase() }, ['clave ñ']],
        [{ exact: '#CHARGE_2' }, ['clave ñ']],
        [{ exact: 'x'.repeat(600) }, []],
        [{ exact: 'a\0b' }, []],
        [{ key: 'pay_50%' }, []],
        [{ search: 'y_50%' }, ['Pay_50%']],
        [{ search: '77881' }, [uuid]],
        [{ search: ids.charge.replaceAll('-', '').slice(4, 20) }, ['clave ñ']],
        [{ state: 'waiting', definition: 'checkout', version: '1' }, ['clave ñ']],
        [{ tenant: 'neighbour', label: 'amount=100' }, ['elsewhere']],
      ]
      for (const [query, keys] of searches) expect({ query, keys: await found(query) }).toEqual({ query, keys })
      expect((await found({ tenant, state: 'unknown', cause: 'status-5*', route: '/pay' })).length).toBe(10)
      ending.open()
      await running
    })

    test('erases a key and a tenant, large responses too, and keeps them taken', async () => {
      const { pay, runs, keys } = service('eraser')
      const spaced = service('eraser', { namespace: 'eu', name: 'europe' })
      const labels = { payer: 'someone@example.test' }
      await pay('large', 201, { labels, text: 'card-4242', times: 60_000 })
      await pay('small', 201, { text: 'card-5555', path: '/people/12345' })
      await spaced.pay('spaced', 201, { text: 'card-5555', times: 60_000 })
      await pay('held', 503, { labels: { payer: 'card-5555' } })
      await service('eraser2').pay('small', 201, { text: 'card-6011' })
      expect([await largeParts(), await found({ exact: labels.payer })]).toEqual([6, ['large']])

      expect(await api('erase', { tenant: 'eraser', key: 'large' })).toMatchObject({ stored: 'nothing', labels: {} })
      expect([await largeParts(), await found({ exact: labels.payer })]).toEqual([3, []])
      expect(await keys.eraseTenant('eraser', ANA)).toMatchObject({
        names: ['eraser', 'eraser|@eu'],
        erased: 3,
        empty: 1,
      })
      expect({
        left: await Promise.all(['card-5555', '/people/12345', 'card-6011'].map(isAnywhere)),
        parts: await largeParts(),
        retry: (await pay('large', 201, { labels })).status,
        held: await found({ tenant: 'eraser', state: 'unknown' }),
        runs: runs.length,
      }).toEqual({ left: [false, false, true], parts: 0, retry: 409, held: ['held'], runs: 3 })
    })

    test('of two opposite verdicts on many keys, each key takes one, and its retry obeys that', async () => {
      const tenant = 'settler'
      const { pay, runs } = service(tenant)
      const names = Array.from({ length: 120 }, (_, index) => `k${index}`)
      await Promise.all(names.map((key) => pay(key, 503)))
      const listed = (await api(`keys?tenant=${tenant}&state=unknown&limit=1000`)).keys
      const keys = listed.map(({ key, attemptId }) => ({ tenant, key, attemptId }))
      const early = await api('resolve-many', { keys, outcome: 'not-executed' })
      expect(new Set(early.results.map(({ code }) => code))).toEqual(new Set(['too-early']))

      const verdicts = await Promise.all([
        api('resolve-many', { keys, ...PAID }),
        api('resolve-many', { keys: keys.toReversed(), outcome: 'not-executed', force: true, by: 'Luis' }),
      ])
      const [paid, freed] = verdicts.map(({ results }) =>
        results.filter(({ result }) => result === 'settled').map(({ key }) => key),
      )
      expect([...paid, ...freed].sort()).toEqual(names.toSorted())
      const losers = verdicts.map(({ results }) =>
        results.filter(({ result, latest }) => result === 'refused' && latest.by),
      )
      expect(losers.map(({ length }) => length)).toEqual([freed.length, paid.length])
      const retries = await Promise.all(names.map((key) => pay(key, 201)))
      expect({
        replayed: names.filter((_key, index) => retries[index].json?.paid).sort(),
        runs: runs.length,
        left: await found({ tenant, state: 'unknown' }),
      }).toEqual({ replayed: paid.sort(), runs: 120 + freed.length, left: [] })
    })

    test('takes a large response, a force free, a mark, a verdict on a step and a cancel', async () => {
      const tenant = 'repairer'
      const { pay } = service(tenant)
      const body = 'receipt '.repeat(80_000)
      await Promise.all([pay('large', 503), pay('stray', 404)])
      expect((await api(`key?tenant=${tenant}&key=stray`)).outlook.changes).toEqual(['free', 'erase'])
      await api('resolve', { tenant, key: 'large', outcome: 'executed', response: { status: 201, body } })
      await api('free', { tenant, key: 'stray' })
      await api('mark-taken', { tenant, key: 'forgotten' })
      const [large, stray, forgotten] = await Promise.all(['large', 'stray', 'forgotten'].map((key) => pay(key, 200)))
      expect([large.text === body, stray.status, forgotten.status]).toEqual([true, 200, 409])

      const { checkout, effects, hooks } = checkoutOn(onceFor(tenant))
      hooks.charge = failing()
      await settled(checkout('order', {}))
      await api('cancel', { tenant, key: 'order', undo: true })
      await api('resolve', { tenant, key: 'order', step: 'charge', outcome: 'executed', value: '{"ref":"ch_9"}' })
      await until('it is undone', async () => (await found({ tenant, state: 'cancelled' })).length === 1)
      expect(effects).toEqual(['reserve', 'charge', 'refund', 'release reserve_1'])
      expect(await found({ exact: 'ch_9' })).toEqual(['order'])
    })
  })
}
