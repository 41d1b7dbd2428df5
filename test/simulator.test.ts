import { expect, test } from 'vitest'
import { audit } from '../proof/simulator/auditor.js'
import { simulate } from '../proof/simulator/run.js'

test('the first hundred seeds pass, and between them meet every kind of fault', async () => {
  const [faults, met] = [[], new Set()]
  for (let seed = 1; seed <= 100; seed++) {
    const result = await simulate(seed)
    faults.push(...result.faults.map((fault) => `seed ${seed}: ${fault}`))
    for (const name of Object.keys(result.counts)) met.add(name)
  }
  expect(faults).toEqual([])
  const kinds = [
    'crashes',
    'pauses',
    'store faults',
    'deploys',
    'steps',
    'resumptions',
    'verdicts',
    'expiries',
    'observed runs',
    'hand-overs',
    'signals taken',
    'late signals',
    'timeouts',
    'cancels',
    'undos',
    'batches',
    'calls of runDue',
    'duplicate orders',
  ]
  expect([...met]).toEqual(expect.arrayContaining(kinds))
})

test.each([7, 9])('seed %i replays exactly, with or without its trace', async (seed) => {
  const [first, second] = [[], []]
  expect([await simulate(seed, first), await simulate(seed, second)]).toEqual([
    await simulate(seed),
    await simulate(seed),
  ])
  expect(first.length).toBeGreaterThan(20)
  expect(first).toEqual(second)
})

const job = { tenant: 'ana', key: 'k', amount: 1 }
const effect = (id, step, after, more = {}) => ({
  ...job,
  id,
  at: id,
  step,
  after,
  requestId: 1,
  declined: false,
  ...more,
})
const asked = (id, status, body, more = {}) => ({
  ...job,
  id,
  sentAt: 10 * id,
  answer: { at: 10 * id + 5, status, body, replayed: false, provisional: false },
  ...more,
})
const value = (step, effect, by) => ({ ...job, step, effect, by })

const order = effect(1, 'order', [])
const charge = effect(2, 'charge', [1])
const paid = asked(1, 201, '{"effects":[1,2]}')
const SOUND = {
  effects: [order, charge],
  requests: [paid],
  values: [value('order', 1, 'first'), value('order', 1, 'first')],
  alarms: [],
  leftOver: [],
  saveTimeoutMs: 1,
  verdictsAreTrue: true,
  hasTwoNames: false,
}

test.each([
  ['a sound run', {}, []],
  [
    'a start-over',
    {
      effects: [order, { ...charge, declined: true }, effect(3, 'cancel', [1, 2]), effect(4, 'order', [])],
      requests: [asked(1, 402, '{"effects":[1,2,3],"startsOver":true}'), asked(2, 201, '{"effects":[4]}')],
    },
    [],
  ],
  [
    'a step that pays twice',
    { effects: [order, charge, effect(3, 'charge', [1, 2])], requests: [asked(1, 201, '{"effects":[1,2,3]}')] },
    ['two effects'],
  ],
  ['a step that overtakes another', { effects: [order, effect(2, 'charge', [])] }, ['out of order']],
  ['an answer that leaves a step out', { requests: [asked(1, 201, '{"effects":[1]}')] }, ['false answer']],
  ['effects that nobody hears of', { requests: [] }, ['lost answer']],
  ['a value that changes', { values: [value('order', 1, 'first'), value('order', 1, 'second')] }, ['changed value']],
  ["another step's value", { values: [value('charge', 1, 'first')] }, ['false value']],
  [
    'a denial of its own effect',
    { requests: [asked(1, 503, 'STORE_UNAVAILABLE'), { ...paid, id: 2 }] },
    ['false denial'],
  ],
  [
    "a denial of an earlier request's",
    { requests: [asked(2, 429, 'rate limited'), asked(3, 201, paid.answer.body)] },
    ['false denial'],
  ],
  ["another tenant's answer", { requests: [paid, { ...paid, id: 2, tenant: 'ben' }] }, ['leak', 'false answer']],
  ['a result that is taken back', { requests: [paid, asked(2, 409, 'CONFLICT')] }, ['changed answer']],
  ['a start that comes to nothing', { requests: [paid, asked(2, 202, '', { key: 'other' })] }, ['lost start']],
  ['an alarm, and an open key', { alarms: ['x'], leftOver: ['y'] }, ['false alarm', 'never settled']],
])('the auditor judges %s', (_name, changes, kinds) => {
  expect(audit({ ...SOUND, ...changes }).map((fault) => fault.split(':')[0])).toEqual(kinds)
})
