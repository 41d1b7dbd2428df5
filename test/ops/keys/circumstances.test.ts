import { expect, test } from 'vitest'
import { guarded } from '../../support/guarded.js'

test('keys are listed by their cause, their route or path, and the time of their first claim', async () => {
  const answer = (_operation, _runs, { headers }) => new Response('', { status: Number(headers.get('status')) })
  const { send, keys, clock, info } = guarded({}, answer, { route: 'POST /orders/:id/:act' })
  await send('a', '{}', { status: 502 }, '/orders/1/pay?x=1')
  clock.ahead = 60_000
  await send('b', '{}', { status: 503 }, '/orders/2/refund')
  await send('c', '{}', { status: 201 }, '/orders/3/pay')
  const middle = (await info('b')).claimedAt
  const listed = async (filter) =>
    (await keys.list(filter)).keys
      .map(({ key }) => key)
      .sort()
      .join('')
  expect({
    cause: await listed({ cause: 'status-502' }),
    causes: await listed({ cause: 'timeout, status-5*' }),
    pattern: await listed({ route: 'POST /orders/:id/:act', state: 'unknown' }),
    request: await listed({ route: 'post /orders/1/pay' }),
    path: await listed({ route: '/orders/*/pay' }),
    part: await listed({ route: '/orders' }),
    since: await listed({ since: new Date(middle).toISOString() }),
    until: await listed({ until: new Date(middle) }),
  }).toEqual({ cause: 'a', causes: 'ab', pattern: 'ab', request: 'a', path: 'ac', part: '', since: 'bc', until: 'a' })
  for (const since of ['2026-03-01 14:05', '01/02/2026', '2026-02-30T10:00Z', '']) {
    await expect(keys.list({ since })).rejects.toThrow('write a time with its zone')
  }
})
