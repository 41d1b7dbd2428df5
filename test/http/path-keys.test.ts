import { describe, expect, test } from 'vitest'
import { spellerFor } from '../../src/http/path-key.js'
import { createGuard } from '../../src/index.js'
import { guarded } from '../support/guarded.js'
import { post } from '../support/http.js'
import { routers } from '../support/routers.js'

const seen = ({ replayed, code, json, status }) => code ?? `${replayed ? 'replay' : 'run'} ${json?.id ?? status}`

test.each(Object.keys(routers))('on %s, a path is one key in each spelling that reaches its route', async (name) => {
  const { guard, info } = guarded()
  let refunds = 0
  const url = await routers[name](guard, { tenant: 'shop', keyFromPath: true }, () => ({ id: ++refunds }))
  const put = (path, key?, body?) => post(url, key, body, {}, { method: 'PUT', path })

  expect(seen(await put('/pix/E1/devolucao/d1'))).toBe('run 1')
  expect(seen(await put('/pix/%451/devolucao/d%31', 'a-header-key'))).toBe('replay 1')
  for (const path of [
    '/pix/E1/devolucao/d1/',
    '/PIX/E1/Devolucao/d1',
    '/pix//E1/devolucao/d1',
    '/pix/E1/%64evolucao/d1',
  ]) {
    const answer = await put(path)
    if (answer.status !== 404) expect([path, seen(answer)]).toEqual([path, 'replay 1'])
  }
  expect(seen(await put('/pix/E1/devolucao/d1', undefined, '{"amount":5}'))).toBe('IDEMPOTENCY_KEY_REUSED')
  for (const path of ['/pix/E1/devolucao/D1', '/pix/E2/devolucao/d1', '/ted/E1/devolucao/d1']) await put(path)
  expect(refunds).toBe(4)
  expect((await info('PUT /pix/E1/devolucao/d1')).state).toBe('completed')
})

test.each([
  ['/refunds/refund-:id.json', '/Refunds/REFUND-Ab.JSON', '/refunds/refund-Ab.json'],
  ['/files/*', '/FILES/A/files', '/files/A/files'],
  ['/refunds/:id', '/mounted/REFUNDS/Refunds', '/mounted/refunds/Refunds'],
  ['/a/:id,/b/:id', '/B/X', '/b/X'],
  ['/refunds/:id', '/refunds/./x/../a%2Fb;session=1', '/refunds/a%2Fb'],
  ['/refunds/:id', '/refunds/a;1?b=2', '/refunds/a%3B1'],
  ['/refunds/:id', '/refunds/a%3b1', '/refunds/a%3B1'],
  ['/refunds/:id', '/refunds/a;line=2;jsessionid=1', '/refunds/a%3Bline%3D2'],
  ['/refunds/:id', '/refunds/%ff%00', '/refunds/%25ff%2500'],
])('under %s, %s is %s', (pattern, path, spelled) => {
  expect(spellerFor('PUT', pattern)(path)).toBe(`PUT ${spelled}`)
})

describe('a key in the path', () => {
  function refunds(...answers) {
    const handler = (_operation, runs) => answers[runs.length - 1] ?? Response.json({ id: runs.length })
    const api = guarded({}, handler, { keyFromPath: true })
    return { ...api, refund: (path = '/refunds/d1', body?) => api.send(undefined, body, {}, path).then(seen) }
  }
  const answer = (status, headers?) => new Response(null, { status, headers })

  test('is released by a clear rejection, and then runs under a new operation id', async () => {
    const { refund, runs } = refunds(answer(422), answer(402))
    expect([await refund(), await refund(), await refund(undefined, '{"amount":5}')]).toEqual([
      'run 422',
      'run 402',
      'run 3',
    ])
    expect(new Set(runs).size).toBe(3)
  })

  test.each([409, 408, 500])('is held by a %i', async (status) => {
    const { refund } = refunds(answer(status))
    expect([await refund(), await refund()]).toEqual([`run ${status}`, 'IDEMPOTENCY_CONFLICT'])
  })

  test('follows a redirect to another spelling, and replays any other', async () => {
    const { refund } = refunds(
      answer(307, { location: '/refunds/d1' }),
      undefined,
      answer(307, { location: '/receipts/1' }),
    )
    expect([await refund('/refunds/d1/'), await refund(), await refund('/refunds/d1/')]).toEqual([
      'run 307',
      'run 2',
      'replay 2',
    ])
    expect([await refund('/refunds/d2'), await refund('/refunds/d2')]).toEqual(['run 307', 'replay 307'])
  })

  test('may be longer than a key', async () => {
    const { refund } = refunds()
    const long = `/refunds/${'x'.repeat(400)}`
    expect([await refund(`${long}1`), await refund(`${long}2`), await refund(`${long}1`)]).toEqual([
      'run 1',
      'run 2',
      'replay 1',
    ])
  })

  test('is refused where every request would have one key', () => {
    expect(() => spellerFor('POST', '/payouts')('/payouts')).toThrow("needs the caller's id in the path")
    expect(() => createGuard({ store: guarded().store, keyFromPath: true })).toThrow('keyFromPath is not an option')
    expect(() => guarded({}, undefined, { keyFromPath: true, keyField: 'key' })).toThrow('cannot both be set')
  })
})
