import { until } from '../../harness/processes.js'
import { guarded } from './guarded.js'
import { failure, onceWith, settled } from './once.js'

export const ORDER = { total: 12345678901234567890n, items: new Map([['book', 2]]) }

/**
 * A route of three steps. `trouble.at` names the step that throws after its effect, or is `between` for a throw after
 * the charge. `calls` has what the providers got.
 */
export function checkout(options, tenant = 'shop') {
  const trouble = { at: undefined, chargeStep: 'charge' }
  const calls = []
  const provider =
    (name, value) =>
    ({ id }) => {
      calls.push({ name, id })
      if (trouble.at === name) throw failure()
      return value
    }
  const handler = async ({ step }) => {
    await step('order', provider('order', ORDER))
    const charge = await step(trouble.chargeStep, provider('charge', { id: 'ch_own' }))
    if (trouble.at === 'between') throw failure('EPIPE')
    await step('transfer', provider('transfer', undefined))
    return Response.json({ charge: charge?.id, fee: typeof charge?.fee }, { status: 201 })
  }
  const service = guarded(options, handler, { tenant, resumable: true, route: 'POST /checkout' })
  const buy = (key, at?) => {
    trouble.at = at
    return settled(service.send(key))
  }
  const idsOf = (step) => calls.filter(({ name }) => name === step).map(({ id }) => id)
  return { ...service, buy, idsOf, trouble }
}

/** A defined operation that fails after its first step while `bank.isDown`. */
export function payOuts(options, defineOptions = { maxAttempts: 1 }) {
  const service = onceWith({ sweepInterval: 20, ...options })
  const bank = { isDown: true, holds: 0 }
  const payOut = service.once.define(
    'pay-out',
    async (_input, { step }) => {
      await step('hold', () => ++bank.holds)
      if (bank.isDown) throw failure('ECONNREFUSED')
      return 'paid'
    },
    defineOptions,
  )
  const info = (key) => service.keys.get({ tenant: options.tenant ?? 'shop', key })
  const finished = (key) => until('it has finished', async () => (await info(key)).state === 'completed')
  return { ...service, bank, finished, pay: (key) => settled(payOut(key, { amount: 5 })) }
}
