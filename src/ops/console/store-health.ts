import { type StopCause, StoreStoppedError } from '../../engine/storage/store.js'
import type { Keys } from '../keys/keys.js'

export type StoreHealth = 'ready' | 'store-unavailable' | `store-${StopCause}`

/** Whether the store would take a claim now, and if not, why. */
export async function storeHealth(keys: Pick<Keys, 'probe'>): Promise<StoreHealth> {
  try {
    await keys.probe()
    return 'ready'
  } catch (error) {
    return error instanceof StoreStoppedError ? `store-${error.stopCause}` : 'store-unavailable'
  }
}
