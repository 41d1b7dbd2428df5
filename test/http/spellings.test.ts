/** One request, or one answer, that is spelled in two ways. */
import { brotliCompressSync, deflateSync, gzipSync } from 'node:zlib'
import { describe, expect, test } from 'vitest'
import { guarded } from '../support/guarded.js'

const json = { 'content-type': 'application/json' }

describe('a compressed request', () => {
  const body = JSON.stringify({ amount: 100, note: 'x'.repeat(500) })

  test('is the same request in any coding, and another amount is not', async () => {
    const { send, runs } = guarded({}, undefined, { labels: (_request, { amount }) => ({ amount }) })
    const as = (coding, bytes) => send('k', bytes, { ...json, 'content-encoding': coding })
    await as('gzip', gzipSync(body, { level: 1 }))
    const retries = [
      await as('gzip', gzipSync(body, { level: 0 })),
      await as('deflate', deflateSync(body)),
      await as('gzip, BR', brotliCompressSync(gzipSync(body))),
      await as('identity', body),
    ]
    expect({
      replayed: retries.map(({ replayed }) => replayed),
      other: (await as('gzip', gzipSync(body.replace('100', '101')))).status,
      runs: runs.length,
    }).toEqual({ replayed: [true, true, true, true], other: 422, runs: 1 })
  })

  test('is held to the size limit once it is decoded', async () => {
    const { send, runs } = guarded({ limits: { requestBytes: 100_000 } })
    const answer = await send('k', gzipSync(Buffer.alloc(50_000_000)), { 'content-encoding': 'gzip' })
    expect({ status: answer.status, runs }).toEqual({ status: 413, runs: [] })
  })

  test('that does not decode is compared as bytes', async () => {
    const { send } = guarded()
    const statusOf = async (bytes) => (await send('k', bytes, { 'content-encoding': 'gzip' })).status
    expect([await statusOf('a'), await statusOf('a'), await statusOf('b')]).toEqual([201, 201, 422])
  })
})

test.each([
  ['identity', null],
  ['br', null],
  ['gzip;q=0, *', null],
  [undefined, null],
  ['br, GZIP;q=0.5', 'gzip'],
  ['*', 'gzip'],
])('a gzipped answer is replayed to Accept-Encoding %j with the coding %j', async (accepted, coding) => {
  const headers = { 'content-encoding': 'gzip', etag: '"zipped"' }
  const { send } = guarded({}, () => new Response(gzipSync('paid'), { status: 201, headers }))
  await send('k', undefined, { 'accept-encoding': 'gzip' })
  const retry = await send('k', undefined, accepted ? { 'accept-encoding': accepted } : {})
  expect({ coding: retry.headers.get('content-encoding'), isPlain: retry.text === 'paid' }).toEqual({
    coding,
    isPlain: !coding,
  })
})

test("a replay has none of the first exchange's request id or rate limits", async () => {
  const headers = { 'x-request-id': 'first', 'ratelimit-remaining': '9', 'x-ratelimit-reset': '1', 'x-payment': 'p1' }
  const { send } = guarded({}, () => new Response(null, { status: 201, headers }))
  await send('k')
  expect([...(await send('k')).headers.keys()]).toEqual(['idempotent-replayed', 'x-payment'])
})

describe('ignore', () => {
  const body = (sentAt, amount = 100) => JSON.stringify({ amount, sentAt, trace: 'a' })

  test.each([
    ['added', [], ['sentAt']],
    ['removed', ['sentAt'], []],
    ['lengthened', ['sentAt'], ['trace', 'sentAt']],
  ])('can be %s between a request and its retry', async (_name, before, after) => {
    const first = guarded({ ignore: before })
    await first.send('k', body(1))
    const { send, runs } = guarded({ ignore: after, store: first.store })
    expect({ same: (await send('k', body(1))).replayed, other: (await send('k', body(1, 101))).status, runs }).toEqual({
      same: true,
      other: 422,
      runs: [],
    })
  })

  test('takes * for every item, in JSON and in a form', async () => {
    const { send } = guarded({ ignore: ['/items/*/sentAt', '/items/0/try'] })
    const items = (at, amount) =>
      JSON.stringify({
        items: [
          { sentAt: at, try: at, amount: 1 },
          { sentAt: at, amount },
        ],
      })
    const form = (at) =>
      send('form', `items[0][sentAt]=${at}&items[0][amount]=1`, { 'content-type': 'application/x-www-form-urlencoded' })
    await Promise.all([send('k', items(1, 2)), form(1)])
    expect({
      json: (await send('k', items(2, 2))).replayed,
      form: (await form(2)).replayed,
      otherAmount: (await send('k', items(1, 3))).status,
    }).toEqual({ json: true, form: true, otherAmount: 422 })
  })

  test.each([
    ['*', /every member/],
    ['/items/*', /every member/],
    ['a, b', /looks like a list/],
    ['/a,/b', /looks like a list/],
    ['meta.sentAt', /write \/meta\/sentAt/],
    ['meta/sentAt', /write \/meta\/sentAt/],
    ['/items[]/sentAt', /write \* for every item/],
    ['sent*', /whole step/],
    ['', /names no field/],
  ])('refuses %j', (entry, message) => {
    expect(() => guarded({ ignore: [entry] })).toThrow(message)
  })
})

test('a key may have spaces, quoted or not, except under colombia', async () => {
  const { send, runs } = guarded()
  expect({
    bare: (await send('order 42')).status,
    quoted: (await send('"order 42"')).replayed,
    withComma: (await send('"order 42, again"')).status,
    colombia: (await guarded({ profile: 'colombia' }).send('order 42')).status,
    runs: runs.length,
  }).toEqual({ bare: 201, quoted: true, withComma: 201, colombia: 400, runs: 2 })
})

describe('a redirect that keeps the method', () => {
  const hops = { '/old/pay/': [308, '/pay/?via=old'], '/pay/': [307, '../pay'] }
  function redirecting() {
    const paths = []
    const service = guarded({}, (_operation, _runs, { url }) => {
      const { pathname } = new URL(url)
      paths.push(pathname)
      const [status, location] = hops[pathname] ?? []
      return status ? new Response(null, { status, headers: { location } }) : new Response('paid', { status: 201 })
    })
    async function follow(path, body?) {
      const answer = await service.send('k', body, {}, path)
      if (!answer.headers.has('location')) return answer
      const next = new URL(answer.headers.get('location'), `http://api.test${path}`)
      return follow(next.pathname + next.search, body)
    }
    return { ...service, paths, follow }
  }

  test('is followed under the same key, and each hop runs once', async () => {
    const { follow, paths } = redirecting()
    const answers = [await follow('/old/pay/'), await follow('/old/pay/')]
    expect(answers).toMatchObject([
      { status: 201, replayed: false },
      { status: 201, replayed: true },
    ])
    expect(paths).toEqual(['/old/pay/', '/pay/', '/pay'])
  })

  test('opens the key to no other body or path', async () => {
    const { send, paths } = redirecting()
    await send('k', undefined, {}, '/pay/')
    expect({
      otherBody: (await send('k', '{"amount":999}', {}, '/pay')).status,
      otherPath: (await send('k', undefined, {}, '/refund')).status,
      paths,
    }).toEqual({ otherBody: 422, otherPath: 422, paths: ['/pay/'] })
  })
})
