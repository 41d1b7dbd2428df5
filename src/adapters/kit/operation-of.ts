import { OPERATION } from '../../http/guard.js'
import type { Run } from '../../http/run/run.js'

/** As `guard.operationOf`, for code that has no guard at hand. Undefined if no wrapper has let the request run. */
export function operationOf(request: object): Run['operation'] | undefined {
  return (request as { [OPERATION]?: Run['operation'] })[OPERATION]
}
