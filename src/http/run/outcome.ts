import type { Outcome } from '../../model/record.js'
import { outcomeOfStatus, type Profile } from '../profiles.js'

/** Who made a response. An adapter hands this to the flow with each one, because only the handler's word is proof. */
export type Author = Maker & {
  /** The adapter cannot rule out that other code answered while the handler still ran, so this never frees a key. */
  readonly unsure?: boolean
}

type Maker =
  /** The handler itself. */
  | { readonly by: 'handler' }
  /** An error handler, which rendered what the handler threw, or what other code threw after its answer. */
  | { readonly by: 'error-handler'; readonly error: unknown; readonly followsAnswer?: boolean }
  /**
   * Other code that ran once the handler had answered or passed the request on, such as a hook or a later route.
   * `handlerStatus` is the status of the handler's own answer, if it gave one.
   */
  | { readonly by: 'later-code'; readonly handlerStatus?: number | undefined }

export const HANDLER: Author = { by: 'handler' }

/** Whether a response with this status says what the handler meant. If not, it proves nothing about the work. */
export function speaksForHandler(author: Author, status: number, profile: Profile): boolean {
  const meaning = (of: number): Outcome => outcomeOfStatus(profile, of)
  if (author.unsure && meaning(status) === 'not-executed') return false
  switch (author.by) {
    case 'handler':
      return true
    case 'error-handler': {
      const meant = deliberateStatusOf(author.error)
      return meant === status || (meant !== undefined && meant >= 400 && meaning(meant) === meaning(status))
    }
    case 'later-code': {
      const { handlerStatus } = author
      // With no word from the handler, a success can complete the key, but an error may hide a payment.
      if (handlerStatus === undefined) return status < 400
      return handlerStatus < 400 === status < 400 && meaning(handlerStatus) === meaning(status)
    }
  }
}

/** The `type` that Express's body parsers give their errors. They run before any work. */
const BODY_PARSER_ERROR = /^(entity|encoding|charset|request|parameters|querystring)\./

/**
 * The status of a framework's own way to answer by throwing: `http-errors`, Nest's `HttpException` or Hono's
 * `HTTPException`. An HTTP client's error has a `status` too, but it is somebody else's.
 */
export function deliberateStatusOf(error: unknown): number | undefined {
  if (!(error instanceof Error) || !('status' in error) || typeof error.status !== 'number') return undefined
  const { status } = error
  if ('expose' in error && typeof error.expose === 'boolean' && 'statusCode' in error && error.statusCode === status) {
    // The errors that `http-errors` makes inherit `expose`. On one that it only wraps, the status may be a provider's.
    const isItsOwn = 'expose' in Object.getPrototypeOf(error)
    return isItsOwn || ('type' in error && BODY_PARSER_ERROR.test(String(error.type))) ? status : undefined
  }
  for (let kind = Object.getPrototypeOf(error); kind; kind = Object.getPrototypeOf(kind)) {
    if (/^_?(HttpException|HTTPException)$/.test(kind.constructor?.name) && 'getResponse' in error) return status
  }
  return undefined
}
