/** A fault that is put into the source on purpose. Each file in `mutations` exports a list of them. */
export interface Mutation {
  readonly name: string
  /** Under `src`. */
  readonly file: string
  /** Text that the file has once, and what takes its place. */
  readonly right: string
  readonly wrong: string
  /** Arguments for vitest, of which an assertion must fail. Without them, the simulator must catch it. */
  readonly caughtBy?: readonly string[]
  /** The kind of fault that the simulator's auditor must find. Default: `two effects`. */
  readonly caughtAs?: string
}
