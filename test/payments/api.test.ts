import { hash, randomUUID, sign } from 'node:crypto'
import { afterAll, beforeAll, describe, expect, test } from 'vitest'
import { openDatabase } from '../../apps/payments/database.js'
import { crc16 } from '../../apps/payments/qr.js'
import { signWebhook } from '../../apps/payments/signatures.js'
import { LEDGER } from '../../apps/payments/tables.js'
import { cleanUp, until } from '../../harness/processes.js'
import { has } from '../../harness/programs.js'
import { redis } from '../../harness/redis.js'
import { post } from '../support/http.js'
import { quickOn } from '../support/long.js'
import { startDeployment, WEBHOOK_SECRET } from '../support/payments.js'

const PAYOUT = '/v1/co/payout/disburse'
const CHARGES = '/v1/charges'
const REPLAYED = 'Transaction already exists (idempotent)'
const payout = (reference, phoneNumber = '3001234567', amount = 1000) => ({ phoneNumber, amount, reference })

/** Each route, with the field that steers the sandbox. */
const ROUTES = [
  ['/v1/co/payin/push', 'phoneNumber', 'PENDING'],
  ['/v1/co/payin/qr', 'reference', 'PENDING'],
  ['/v1/co/breb/payin/qr', 'reference', 'PENDING'],
  ['/v1/co/breb/payin/key', 'reference', 'PENDING'],
  [PAYOUT, 'phoneNumber', 'COMPLETED'],
  ['/v1/co/breb/payout', 'brebKey', 'COMPLETED'],
]

for (const [kind, installed] of [
  ['sqlite', true],
  ['postgres', has('postgres')],
  ['redis', has('postgres', 'redis-server')],
]) {
  describe.skipIf(!installed)(`on ${kind}`, quickOn(['sqlite'], kind), () => {
    let api
    beforeAll(async () => {
      api = await startDeployment(kind)
    })
    afterAll(cleanUp)
    const balance = () => api.client().balance()

    describe.concurrent.each(ROUTES.map((route, index) => [...route, index]))('%s', (path, steered, status, index) => {
      /** The amount tells this order's calls from all others in the book. */
      let orders = 0
      function newOrder(steering?) {
        const amount = 100_000 + index * 100 + orders++
        const order = { reference: randomUUID(), amount, [steered]: steering ?? '3001234567', externalId: randomUUID() }
        const calls = async () => (await api.calls(order.reference)).filter((call) => call.amount === amount)
        return {
          order,
          calls,
          send: (key = order.externalId, changes = {}, options?) =>
            api.send(path, key, { ...order, ...changes }, options),
        }
      }

      test('a missing or malformed key makes no transaction and no call', async () => {
        const { order, send, calls } = newOrder()
        expect((await api.send(path, undefined, order)).json).toEqual({
          code: 'IDEMPOTENCY_KEY_REQUIRED',
          message: expect.any(String),
        })
        for (const key of ['a/b', 'k'.repeat(129)])
          expect(await send(key, { amount: -1 })).toMatchObject({ status: 400, code: 'IDEMPOTENCY_KEY_INVALID' })
        expect([await calls(), await api.client().transactions(order.externalId)]).toEqual([[], []])
      })

      test('a new key runs, the same body replays, another is refused, and each partner has its own keys', async () => {
        const { order, send, calls } = newOrder()
        const first = await send()
        expect(first).toMatchObject({
          status: 201,
          json: { data: { status, amount: order.amount, externalId: order.externalId } },
        })
        const again = await api.send(path, order.externalId, Object.fromEntries(Object.entries(order).reverse()))
        expect([again.status, again.json]).toEqual([200, { message: REPLAYED, data: first.json.data }])
        expect(await send(undefined, { amount: 1 })).toMatchObject({ status: 422, code: 'IDEMPOTENCY_KEY_REUSED' })
        expect([(await calls()).length, await api.client().transaction(first.json.data.id)]).toEqual([
          1,
          first.json.data,
        ])
        await expect(api.client(1).transaction(first.json.data.id)).rejects.toThrow(/404/)
        expect([(await send(undefined, {}, { partner: 1 })).status, (await calls()).length]).toEqual([201, 2])
      })

      test('a key that is taken, with nothing to return, gets 409', async () => {
        const { order, send, calls } = newOrder()
        await send()
        const id = { tenant: api.partners[0].id, key: order.externalId }
        if (status === 'PENDING')
          await fetch(`${api.providerUrl()}/orders/${(await calls())[0].operationId}/approve`, { method: 'POST' })
        await api.withKeys(async (keys) => {
          await until('it has ended', async () => (await keys.get(id)).state === 'completed')
          await keys.erase(id, { by: 'test', reason: 'test' })
        })
        expect([(await send()).code, (await calls()).length]).toEqual(['IDEMPOTENCY_CONFLICT', 1])
      })

      test('a rejection frees the key', async () => {
        const { send, calls } = newOrder('3000000400')
        expect([(await send()).code, (await send()).code]).toEqual(['PROVIDER_REJECTED', 'PROVIDER_REJECTED'])
        expect(new Set((await calls()).map(({ operationId }) => operationId)).size).toBe(2)
        expect((await send(undefined, { [steered]: '3001234567' })).status).toBe(201)
      })

      const PAID = { status: 200, json: { message: REPLAYED, data: { status: 'COMPLETED' } } }
      const NOT_PAID = { status: 409, code: 'IDEMPOTENCY_CONFLICT', json: { data: { status: 'FAILED' } } }
      test.each([
        ['3000000500', 502, PAID],
        ['3000000503', 502, NOT_PAID],
        ['3000000504', 504, PAID],
      ])('after %s (%i) the key is never freed, and a retry settles it for good', async (steering, first, final) => {
        const { send, calls } = newOrder(steering)
        const { status: given, headers, json } = await send()
        // The provider's webhook may tell of a pay-in before the provider's own answer has failed.
        if (status === 'PENDING' && final === PAID && given === 201) expect(json.data.status).toBe('COMPLETED')
        else expect({ given, held: headers['idempotency-status'] }).toEqual({ given: first, held: 'unknown' })
        const [retry, later] = [await send(), await send()]
        expect(retry).toMatchObject({ ...final, replayed: true })
        expect(retry.headers).not.toHaveProperty('idempotency-status')
        expect(later).toMatchObject({ status: retry.status, json: retry.json })
        expect((await send(undefined, { amount: 1 })).code).toBe('IDEMPOTENCY_KEY_REUSED')
        expect(await calls()).toMatchObject([{ paid: final === PAID }])
      })
    })

    // The provider takes 2 s over these, so they run apart from the load of the tests above.
    test('on each route, a retry in flight gets 409', async () => {
      const retryInFlight = async ([path, steered], index) => {
        const order = {
          reference: randomUUID(),
          amount: 150_000 + index,
          [steered]: '3000000202',
          externalId: randomUUID(),
        }
        const send = () => api.send(path, order.externalId, order)
        const answers = await Promise.all([send(), send()])
        const [first, retry] = answers.sort((a, b) => a.status - b.status)
        const later = (await send()).status
        const calls = (await api.calls(order.reference)).filter(({ amount }) => amount === order.amount).length
        return { first: first.status, retry: `${retry.status} ${retry.code}`, later, calls }
      }
      for (const answers of await Promise.all(ROUTES.map(retryInFlight)))
        expect(answers).toEqual({ first: 201, retry: '409 IDEMPOTENCY_IN_FLIGHT', later: 200, calls: 1 })
    })

    test('a hold is captured, returned, or kept until the payment settles with no retry', async () => {
      const { available } = await balance()
      await api.send(PAYOUT, randomUUID(), payout('a', undefined, 100))
      await api.send(PAYOUT, randomUUID(), payout('b', '3000000400', 10))
      await api.send(PAYOUT, 'held', payout('c', '3000000503', 1))
      expect(await balance()).toEqual({ available: available - 101, held: 1 })
      await until('nothing is held', async () => (await balance()).held === 0)
      expect(await balance()).toEqual({ available: available - 100, held: 0 })
    })

    test('a bad body names its field, holds nothing and frees the key; so does a lack of funds', async () => {
      const [key, before] = [randomUUID(), await balance()]
      for (const [path, body, field] of [
        ...[0, 1.5, '10', 1e21].map((amount) => [PAYOUT, payout(key, undefined, amount), 'amount']),
        [PAYOUT, payout(key, '6011234567'), 'phoneNumber'],
        [PAYOUT, { amount: 1 }, 'phoneNumber'],
        [PAYOUT, payout('a\0b'), 'reference'],
        ...['{', '[]', '', '{"amount":1,"amount":9,"phoneNumber":"3001234567"}'].map((text) => [PAYOUT, text, 'body']),
        ['/v1/co/breb/payout', { brebKey: '@ana', amount: 12_110_001 }, 'amount'],
        ['/v1/co/breb/payout', { brebKey: '@', amount: 1 }, 'brebKey'],
        ['/v1/co/breb/payout', { brebKey: '@abcdefghij0123456789k', amount: 1 }, 'brebKey'],
        [CHARGES, { amount: 1, currency: 'dollars' }, 'currency'],
        ...ROUTES.map(([path, steered]) => [path, { amount: 1, [steered]: '3001234567', currency: 'USD' }, 'currency']),
        [PAYOUT, { ...payout(key), moneda: 'USD' }, 'moneda'],
        [PAYOUT, { ...payout(key), brebKey: '@ana' }, 'brebKey'],
      ]) {
        expect(await api.send(path, key, body)).toMatchObject({
          status: 400,
          json: { field, message: expect.stringContaining(field) },
        })
      }
      expect(await api.send(PAYOUT, key, payout(key, undefined, 2e8))).toMatchObject({
        status: 422,
        code: 'INSUFFICIENT_FUNDS',
      })
      expect([await balance(), await api.calls(key), await api.client().transactions(key)]).toEqual([before, [], []])
      expect(await api.send(PAYOUT, key, { ...payout(key), currency: 'cop' })).toMatchObject({
        status: 201,
        json: { data: { currency: 'COP' } },
      })
    })

    test('numbers and keys are taken as people type them', async () => {
      for (const typed of [
        '+57 300 123 4567',
        '(300) 123-4567',
        '573001234567',
        '\u202a+57\u00a0300 1234567\u202c',
        3001234567,
      ]) {
        expect((await api.send(PAYOUT, randomUUID(), payout('typed', typed))).json.data.phoneNumber).toBe('3001234567')
      }
      for (const [brebKey, clean] of [
        ['+57 300 123 4567', '3001234567'],
        [' Ana@Example.com', 'ana@example.com'],
        ['1.020.304.050', '1020304050'],
        ['@Ana1', '@Ana1'],
        ['@abcdefghij0123456789', '@abcdefghij0123456789'],
        ['0012345678', '0012345678'],
      ]) {
        const key = randomUUID()
        expect((await api.send('/v1/co/breb/payout', key, { brebKey, amount: 1 })).json.data).toMatchObject({
          brebKey: clean,
          externalId: key,
        })
      }
    })

    test('a bad signature gets no replay, and a copied request no second payout', async () => {
      const [key, { id, privateKeyPem }] = [randomUUID(), api.partners[0]]
      const body = JSON.stringify(payout(key))
      const signed = (timestamp = Math.floor(Date.now() / 1000), nonce = randomUUID()) => ({
        'x-partner-id': id,
        'x-timestamp': timestamp,
        'x-nonce': nonce,
        'x-signature': sign(
          'sha256',
          Buffer.from(`POST\n${PAYOUT}\n${timestamp}\n${nonce}\n${hash('sha256', body)}`),
          privateKeyPem,
        ).toString('base64'),
      })
      const send = async (headers, own = key, sent = body) =>
        (await post(api.nextUrl() + PAYOUT, undefined, sent, { ...headers, 'x-idempotency-key': own })).status
      const copied = signed()
      expect([await send(copied), await send(copied), await send(copied, 'fresh')]).toEqual([201, 200, 401])
      const bad = [
        {},
        signed(1e9),
        { ...signed(), 'x-partner-id': api.partners[1].id },
        { ...signed(), 'x-signature': 'AAAA' },
      ]
      expect([
        ...(await Promise.all(bad.map((headers) => send(headers)))),
        await send(signed(), key, ` ${body}`),
      ]).toEqual(Array(5).fill(401))
      expect(await api.calls(key)).toHaveLength(1)
    })

    test.each([
      ['3000000500', { statuses: [502, 200], ending: 'COMPLETED', paid: [true] }],
      ['3000000503', { statuses: [502, 409], ending: 'Error 409', paid: [false] }],
    ])(
      'a loop that retries 5xx with one key, and takes any 2xx as paid, is right about %s',
      async (phone, expected) => {
        const key = randomUUID()
        const body = JSON.stringify(payout(key, phone))
        const statuses = []
        async function disburse() {
          while (statuses.length < 3) {
            const headers = { ...api.client().authHeaders('POST', PAYOUT, body), 'X-Idempotency-Key': key }
            const response = await fetch(api.nextUrl() + PAYOUT, { method: 'POST', headers, body })
            statuses.push(response.status)
            if (response.ok) return (await response.json()).data.status
            if (response.status < 500) throw new Error(`Error ${response.status}`)
          }
        }
        const ending = await disburse().catch(({ message }) => message)
        expect({ statuses, ending, paid: (await api.calls(key)).map(({ paid }) => paid) }).toEqual(expected)
        expect(await api.client().transactions(key)).toHaveLength(1)
      },
    )

    test('the retrying client takes a payment that was not paid as a final rejection', async () => {
      const endings = [
        await api.client().create('PAYOUT', payout('final', '3000000503'), { backoffMs: 1 }),
        await api.client().create('CHARGE', { amount: 503, currency: 'usd' }, { backoffMs: 1 }),
      ]
      expect(endings).toMatchObject([
        { ending: 'rejection', status: 409, payment: { status: 'FAILED' } },
        { ending: 'rejection', status: 402, payment: { status: 'FAILED' } },
      ])
    })

    test('a QR payload is well formed', async () => {
      const { qr } = (await api.send('/v1/co/breb/payin/qr', randomUUID(), { amount: 25_000 })).json.data
      const fieldsOf = (text) =>
        text
          ? { [text.slice(0, 2)]: text.slice(4, 4 + +text.slice(2, 4)), ...fieldsOf(text.slice(4 + +text.slice(2, 4))) }
          : {}
      expect(crc16('123456789')).toBe('29B1')
      expect(fieldsOf(qr)).toMatchObject({
        '00': '01',
        '01': '12',
        53: '170',
        54: '25000',
        58: 'CO',
        63: crc16(qr.slice(0, -4)),
      })
      expect(fieldsOf(fieldsOf(qr)[26])).toEqual({ '00': 'CO.COM.RBM.LLA', '04': expect.stringMatching(/^@\w{1,19}$/) })
    })

    test('a pay-in is credited once, by signed webhooks alone, however many come', async () => {
      const [key, before] = [randomUUID(), await balance()]
      await api.send('/v1/co/payin/qr', key, { amount: 777, reference: key })
      const { operationId } = await api.called(key)
      const hook = async (id, amount = 777, secret = WEBHOOK_SECRET) => {
        const body = JSON.stringify({ id, type: 'payin.paid', operationId, amount })
        return (
          await post(`${api.nextUrl()}/webhooks/provider`, undefined, body, {
            'x-provider-signature': signWebhook(secret, body),
          })
        ).status
      }
      expect([
        await hook(key, 777, 'forged'),
        await hook(key, 778),
        (await api.client().transactions(key))[0].status,
      ]).toEqual([401, 422, 'PENDING'])
      await fetch(`${api.providerUrl()}/orders/${operationId}/approve`, { method: 'POST' })
      expect(await Promise.all([hook(key), hook(key), hook(`${key}-2`)])).toEqual([200, 200, 200])
      const { available, held } = await balance()
      expect([
        available - before.available,
        held - before.held <= 0,
        (await api.client().transactions(key))[0].status,
      ]).toEqual([777, true, 'COMPLETED'])
    })

    describe.concurrent('charges', () => {
      const charging = (amount) => {
        const key = randomUUID()
        // As the example in the source document: no Content-Type.
        const send = (options = {}) =>
          api.send(CHARGES, key, `{\n  "amount": ${amount},\n  "currency": "usd"\n}`, {
            headers: { 'content-type': undefined },
            ...options,
          })
        return { key, send }
      }

      test('a new key runs, a duplicate waits for it, and a later one gets the stored response', async () => {
        const { key, send } = charging(202)
        const first = send()
        await api.called(key)
        const answers = [...(await Promise.all([first, send(), send()])), await send()]
        expect(answers.map(({ status, text }) => [status, text])).toEqual(Array(4).fill([201, answers[0].text]))
        expect([
          (await api.calls(key)).length,
          await (await api.client().send('GET', `${CHARGES}/${answers[0].json.id}`)).json(),
        ]).toEqual([1, answers[0].json])
        expect(
          (await send({ headers: { authorization: 'Bearer sk_test_123', Authorization: undefined } })).status,
        ).toBe(401)
        if (kind === 'redis') expect(await redis(api.env.REDIS_URL, 'DBSIZE')).toBeGreaterThan(1)
      })

      test('a decline is stored and replayed', async () => {
        const { key, send } = charging(400)
        expect([await send(), await send(), (await api.calls(key)).length]).toMatchObject([
          { status: 402 },
          { status: 402, replayed: true },
          1,
        ])
      })

      test.each([
        [500, 502, { status: 200, json: { status: 'COMPLETED' } }],
        [503, 502, { status: 402, json: { status: 'FAILED', code: 'CHARGE_FAILED' } }],
        [504, 504, { status: 200, json: { status: 'COMPLETED' } }],
      ])('%i is unconfirmed, and a retry settles it for good', async (amount, first, final) => {
        const { key, send } = charging(amount)
        expect({ first: (await send()).status, retry: await send(), later: await send() }).toMatchObject({
          first,
          retry: final,
          later: final,
        })
        expect(await api.calls(key)).toHaveLength(1)
      })
    })

    test('30 simultaneous payouts never overdraw', async () => {
      const { available } = await api.client(1).balance()
      const amount = Math.floor(available / 10)
      const answers = await Promise.all(
        Array.from({ length: 30 }, () =>
          api.send(PAYOUT, randomUUID(), payout('rush', undefined, amount), { partner: 1 }),
        ),
      )
      expect(answers.map(({ status }) => status).sort()).toEqual([...Array(10).fill(201), ...Array(20).fill(422)])
      expect([await api.client(1).balance(), (await api.calls('rush')).length]).toEqual([
        { available: available - 10 * amount, held: 0 },
        10,
      ])
    })

    test('no secret is logged, or stored in the clear', async () => {
      const db = await openDatabase(api.ledger, LEDGER)
      const stored = JSON.stringify(await db.query.selectFrom('partners').selectAll().execute())
      await db.close()
      for (const text of [stored, api.servers[0].process.output])
        expect(text).not.toMatch(/sk_test_\w|PRIVATE|3001234567/)
    })

    test('after kill -9 in the middle of a payout, it settles by itself', async () => {
      const send = () => api.send(PAYOUT, 'killed', payout('killed', '3000000504'))
      send().catch(() => {})
      await until('it is paid', async () => (await api.called('killed')).paid)
      await Promise.all(api.servers.map((server) => server.crashAndRestart()))
      await until('nothing is held', async () => (await balance()).held === 0)
      await until('no key is left open', async () => (await api.openKeys()).length === 0)
      expect([await send(), await api.calls('killed')]).toMatchObject([
        { status: 200, json: { data: { status: 'COMPLETED' } } },
        [{ paid: true }],
      ])
    })

    test('the ledger balances, and agrees with the provider', async () => expect(await api.audit()).toEqual([]))
  })
}
