import type { ServerResponse } from 'node:http'
import type { HeaderOf } from '../engine/claiming/tenant-names.js'
import type { Holder } from '../engine/semaphore.js'
import type { KeyId } from '../engine/storage/store.js'

/** The request that is being answered. */
export class Exchange implements KeyId {
  readonly acceptEncoding: string | undefined

  constructor(
    readonly tenant: string,
    readonly key: string,
    readonly route: string,
    readonly holder: Holder,
    readonly res: ServerResponse | undefined,
    readonly header: HeaderOf,
  ) {
    // A handler may change its request's headers.
    this.acceptEncoding = header('accept-encoding')
  }
}
