/** MongoDB's schema 1, of version 0.2.0, had open rows in the purge's index, whose name holds the version. */
import type { Keys } from '../stores/mongodb/keys.js'

type Indexes = Parameters<Keys['collection']['createIndexes']>[0]

export async function upgradeMongodb({ collection }: Keys, indexes: Indexes): Promise<void> {
  await collection.createIndexes(indexes)
  // Another process may have dropped it.
  await collection.dropIndex('expiry_v1').catch((error) => error.codeName === 'IndexNotFound' || Promise.reject(error))
}
