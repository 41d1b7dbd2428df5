import { inspect } from 'node:util'
import { expect, test } from 'vitest'
import { createGuard, createKeys, createOnce, openMemory } from '../../src/index.js'
import { guarded } from '../support/guarded.js'

const store = openMemory()

test.each([
  [
    'secret',
    () => createGuard({ store, secret: 'a' }),
    /secret is not an option of createGuard. Did you mean secrets\?/,
  ],
  ['reconciler', () => createGuard({ store, reconciler() {} }), /reconciler is not .* Did you mean reconcile\?/],
  ['secret of createOnce', () => createOnce({ store, secret: 'a' }), /secret is not an option of createOnce/],
  ['secret of createKeys', () => createKeys({ store, secret: 'a' }), /secret is not an option of createKeys/],
  ['one secret as text', () => createGuard({ store, secrets: '11'.repeat(32) }), /secrets is not a list/],
  ['one ignored field as text', () => createGuard({ store, ignore: 'sentAt' }), /ignore is not a list/],
  ['one account header as text', () => createGuard({ store, tenantHeaders: 'host' }), /tenantHeaders is not a list/],
  ['a limit', () => createGuard({ store, limits: { bodyBytes: 1 } }), /bodyBytes is not an option of limits/],
  ['a member of a profile', () => createGuard({ store, profile: { headerName: 'X' } }), /Did you mean header\?/],
  ['reconcile on a route', () => guarded({}, undefined, { reconcile() {} }), /reconcile is not an option of a route/],
  [
    'an option of a call',
    () => createOnce({ store, tenant: 't' })('k', {}, () => 1, { label: {} }),
    /Did you mean labels\?/,
  ],
])('a wrong option is named: %s', async (_name, use, message) => {
  await expect(async () => use()).rejects.toThrow(message)
})

test('transaction: true on a store that opens later, and has none, is an error that names the option', async () => {
  const { send, runs } = guarded({ store: async () => openMemory(), transaction: true })
  await expect(send('k')).rejects.toThrow(/transaction: true needs a PostgreSQL or MySQL store/)
  expect(runs).toEqual([])
})

test('an operation and a guard show no secret when they are logged', async () => {
  const secret = 'ab'.repeat(32)
  const shown = []
  const show = (value) => shown.push(inspect(value, { depth: 12, showHidden: false, maxArrayLength: null }))
  let members
  const { send, guard } = guarded({ secrets: [secret] }, (operation) => {
    members = Object.keys(operation)
    show(operation)
    return new Response()
  })
  await send('k')
  show(guard)
  expect({ members, showsSecret: /ab ?ab ?ab/.test(shown.join()) }).toEqual({
    members: ['id', 'tenant', 'key', 'setOutcome', 'step', 'startOver'],
    showsSecret: false,
  })
})
