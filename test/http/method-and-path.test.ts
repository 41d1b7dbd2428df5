import { expect, test } from 'vitest'
import { methodAndPath } from '../../src/http/parse.js'
import { guarded } from '../support/guarded.js'

test('a key records its method and path in every state, until it is erased', async () => {
  const { send, info, keys } = guarded({}, (_operation, _runs, request) => {
    return new Response('{}', { status: Number(request.headers.get('status')) })
  })
  const recordedAfter = async (key, status, path) => {
    await send(key, '{}', { status }, `${path}?token=secret`)
    const { state, request } = await info(key)
    return `${state}: ${request}`
  }
  expect(await recordedAfter('a', 201, '/orders/1/pay')).toBe('completed: POST /orders/1/pay')
  expect(await recordedAfter('b', 500, '/orders/2/pay')).toBe('unknown: POST /orders/2/pay')
  expect(await recordedAfter('c', 429, '/orders/3/pay')).toBe('released: POST /orders/3/pay')
  expect(await recordedAfter('c', 201, '/orders/4/pay')).toBe('completed: POST /orders/4/pay')

  await keys.erase({ tenant: 'shop', key: 'a' }, { by: 'ana', reason: 'asked to' })
  expect((await info('a')).request).toBeUndefined()
})

test('a completed key grows by its method and path, and by 124 bytes at most', async () => {
  const { send, store } = guarded({}, () => new Response('{}'))
  const bytesAt = async (key, path) => {
    await send(key, '{}', {}, path)
    return (await store.get({ tenant: 'shop', key })).row.body.length
  }
  const withoutAny = (await bytesAt('a', '/')) - '\nPOST /'.length
  expect({
    usual: (await bytesAt('b', '/payouts')) - withoutAny,
    long: (await bytesAt('c', `/${'x'.repeat(14_000)}`)) - withoutAny,
  }).toEqual({ usual: 14, long: 124 })
})

test.each([
  ['POST', '/pay;jsessionid=secret/now#secret', 'POST /pay/now'],
  ['POST', 'http://user:secret@api.test/pay?secret', 'POST /pay'],
  ['POST', 'http://api.test?a=/b', 'POST /'],
  ['POST "PUT"', '/pay', 'POST /pay'],
  ['PATCH', '/a b\n\0ñ\ud800', 'PATCH /a%20b%0A%00%C3%B1%EF%BF%BD'],
])('%s %j is recorded as %s', (method, url, recorded) => {
  expect(methodAndPath(method, url)).toBe(recorded)
})
