import type { KnownOutcome } from '../model/record.js'
import { within } from '../runtime.js'
import type { KeyId } from '../storage/store.js'
import type { Parts } from './parts.js'

/** What a reconciler has found out. */
export interface Finding {
  readonly outcome: KnownOutcome
  /** For `executed`. It is not sealed yet. */
  readonly payload: Uint8Array | undefined
  readonly reason: string
}

/** Calls a hook of the user's. One that throws or takes too long is reported, and counts as having no answer. */
export async function askHook<Answer>(
  { runtime, settings, events }: Pick<Parts, 'runtime' | 'settings' | 'events'>,
  hook: 'lookup' | 'reconcile',
  id: KeyId,
  ask: () => Promise<Answer>,
): Promise<Answer | undefined> {
  try {
    return await within(runtime, settings.hookTimeoutMs, hook, ask())
  } catch (error) {
    events.fault(hook, error, id)
    return undefined
  }
}
