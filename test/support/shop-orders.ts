import { until } from '../../harness/processes.js'
import { onceWith } from './once.js'

export const DAY = 86_400_000
export const ana = { by: 'ana', reason: 'asked the bank' }
export const theKey = { tenant: 'shop', key: 'k' }

/**
 * A checkout with two undos, a wait and a point of no return. `effects` is what its provider did. `hooks[name]` runs
 * inside the step or undo of that name, after its effect.
 */
export function checkoutOn(owner, { effects = [], hooks = {}, options = {} } = {}) {
  const ids = {}
  const act = async (name, id) => {
    await hooks[`before ${name}`]?.()
    effects.push(name)
    ids[name] = id
    await hooks[name]?.()
    return { ref: `${name}_${effects.length}` }
  }
  const checkout = owner.define(
    'checkout',
    async (_cart, { step, waitFor, cancel }) => {
      await step('reserve', ({ id }) => act('reserve', id), {
        undo: ({ value, id }) => act(`release ${value.ref}`, id),
      })
      const charge = await step('charge', ({ id }) => act('charge', id), {
        reference: ({ ref }) => ref,
        undo: ({ id }) => act('refund', id),
        ...options.charge,
      })
      const result = await waitFor('result', { timeout: '3d', meanwhile: { approveAt: charge.ref } })
      if (result !== 'paid') return cancel('The payer did not pay')
      await step('transfer', ({ id }) => act('transfer', id))
      await hooks.end?.()
      return { charge: charge.ref }
    },
    { backoff: 1, ...options.define },
  )
  return { checkout, effects, ids, hooks }
}

/** The checkout on a `once` whose background work is quick. */
export function shop({ once: options, ...setup } = {}) {
  const world = onceWith({ sweepInterval: 5, ...options })
  const made = checkoutOn(world.once, setup)
  const reaches = (state, key = 'k') => until(`it is ${state}`, async () => (await world.info(key))?.state === state)
  const contradicted = async () => (await world.keys.list({ contradicted: true })).keys.map(({ key }) => key)
  const problems = () => world.events.filter(({ type }) => type === 'contradiction').map(({ problem }) => problem)
  return { ...world, ...made, reaches, contradicted, problems }
}
