import { expect, test } from 'vitest'
import { audit } from '../proof/simulator/auditor.js'
import { simulate } from '../proof/simulator/run.js'

test.each([
  [64, 'a commit that was acknowledged after its lease was reported as rolled back'],
  [107, 'a decline that was rolled back reached its caller as final'],
])('seed %i: %s', async (seed) => expect((await simulate(seed)).faults).toEqual([]))

test('a seed replays exactly, with or without its trace', async () => {
  const [first, second] = [[], []]
  expect([await simulate(7, first), await simulate(7, second)]).toEqual([await simulate(7), await simulate(7)])
  expect([first.length > 20, first]).toEqual([true, second])
})

test('the auditor sees a leak, a denial and what was left over', () => {
  const effects = [{ id: 1, tenant: 'ana', key: 'k', amount: 1, declined: false, requestId: 1 }]
  const asked = (id, tenant, status, body) => ({
    id,
    tenant,
    key: 'k',
    amount: 1,
    sentAt: 0,
    answer: { at: 1, status, body, replayed: false, provisional: false },
  })
  const faults = audit({
    effects,
    requests: [asked(1, 'ana', 429, 'rate limited'), asked(2, 'ben', 201, '{"payment":1,}')],
    saveTimeoutMs: 1,
    leftOver: ['a key'],
  })
  expect(faults.map((fault) => fault.split(':')[0])).toEqual([
    'never settled',
    'lost answer',
    'false denial',
    'leak',
    'false answer',
  ])
})
