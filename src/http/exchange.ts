import type { ServerResponse } from 'node:http'
import type { KeyId } from '../core/storage/store.js'
import type { Holder } from './budget.js'

/** The request that is being answered. */
export class Exchange implements KeyId {
  constructor(
    readonly tenant: string,
    readonly key: string,
    readonly route: string,
    readonly holder: Holder,
    readonly res: ServerResponse | undefined,
    readonly acceptEncoding: string | undefined,
  ) {}
}
