import fc from 'fast-check'
import { expect, test } from 'vitest'
import { ROOT } from '../../../harness/processes.js'
import { run } from '../../support/http.js'
import { onceWith, settled } from '../../support/once.js'

/** What the first call and a later one get. */
async function bothCalls(value, options = {}) {
  const { once, ...service } = onceWith(options)
  const first = await settled(once('k', {}, () => value))
  return { first, later: await settled(once('k', {}, () => 'again')), ...service }
}

class Money {
  #cents = 150n
  currency = 'usd'
  get cents() {
    return this.#cents
  }
  format() {}
}

test.each([
  ['a BigInt', { amount: 2n ** 70n }, { amount: 2n ** 70n }],
  ['a Map of Sets', new Map([[1n, new Set(['a'])]]), new Map([[1n, new Set(['a'])]])],
  ['numbers that JSON has no word for', [Number.NaN, -Infinity, undefined], [Number.NaN, -Infinity, undefined]],
  ['bytes', Uint8Array.of(0, 255), Uint8Array.of(0, 255)],
  ['a Date, as its JSON', { at: new Date(0) }, { at: '1970-01-01T00:00:00.000Z' }],
  ['an instance, as its data', new Money(), { currency: 'usd', cents: 150n }],
  ['an error', Object.assign(new RangeError('no'), { code: 7 }), { name: 'RangeError', message: 'no', code: 7 }],
  ['what looks like a tag', [{ $unavez: 'bigint', content: '1' }, 1n], [{ $unavez: 'bigint', content: '1' }, 1n]],
])('%s comes back the same to every call', async (_name, value, stored) => {
  const { first, later } = await bothCalls(value)
  expect({ first, later }).toEqual({ first: stored, later: stored })
})

test('any plain data comes back as it was', async () => {
  const { once } = onceWith()
  const data = fc.anything({
    withBigInt: true,
    withMap: true,
    withSet: true,
    key: fc.constantFrom('a', '$unavez', 'content'),
    values: [fc.string(), fc.integer(), fc.constant(null), fc.bigInt()],
  })
  let count = 0
  await fc.assert(
    fc.asyncProperty(data, async (value) => void expect(await once(`${count++}`, {}, () => value)).toEqual(value)),
    { seed: 20_270_101, numRuns: 300 },
  )
})

const circular = {}
circular.self = circular

test.each([
  ['contains itself', circular],
  ['is a Response', { response: new Response() }],
  ['is over the limit', 'x'.repeat(2000)],
])(
  'a value that %s is reported, leaves a message that can be acknowledged, and can be given by a person',
  async (_name, value) => {
    const { first, later, faults, keys, store } = await bothCalls(value, { limits: { responseBytes: 1000 } })
    expect({ isReturned: first === value, later, faults: faults('value').length }).toMatchObject({
      isReturned: true,
      later: { code: 'IDEMPOTENCY_CONFLICT', done: true, retryable: false },
      faults: 1,
    })
    const id = { tenant: 'shop', key: 'k' }
    const ana = { by: 'ana', reason: 'from the log' }
    expect((await keys.resolve(id, { outcome: 'not-executed' }, { ...ana, force: true })).refusal).toBe('not-unknown')
    await keys.resolve(id, { outcome: 'executed', value: 'given' }, ana)
    expect(await onceWith({ store }).once('k', {}, () => 'again')).toBe('given')
  },
)

test('the types of values are those that they have on a later run', async () => {
  const flags = ['--ignoreConfig', '--noEmit', '--strict', '--skipLibCheck', '--module', 'nodenext', '--types', 'node']
  const tsc = [
    'node_modules/typescript/bin/tsc',
    ...flags,
    'test/fixtures/typed-steps.ts',
    'test/fixtures/typed-operations.ts',
  ]
  expect(await run(process.execPath, tsc, { cwd: ROOT })).toEqual({ code: 0, stdout: '', stderr: '' })
})
