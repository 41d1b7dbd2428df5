import { onTestFinished } from 'vitest'
import { createKeys, createOnce, openMemory } from '../../src/index.js'
import { silent } from './http.js'

/** A `once` for the length of one test, on a store whose clock the test moves. */
export function onceWith(options = {}) {
  const clock = { ahead: 0 }
  const store = options.store ?? openMemory({ now: () => Date.now() + clock.ahead })
  const once = createOnce({ tenant: 'shop', logger: silent, ...options, store })
  const events = []
  once.subscribe((event) => events.push(event))
  onTestFinished(() => void once.close())
  const keys = createKeys({ store, secrets: options.secrets, logger: silent })
  const faults = (source) => events.filter((event) => event.type === 'fault' && event.source === source)
  return { once, store, clock, events, faults, keys, info: (key = 'k') => keys.get({ tenant: 'shop', key }) }
}

export const failure = (code = 'ECONNRESET') => Object.assign(new Error('card 4242 failed'), { code })
export const failing = (code?) => () => Promise.reject(failure(code))

/** What a call ended with: its value, or its error. */
export const settled = (call) => call.catch((error) => error)
