/** A refusal that is answered as `{ code, message }`. It is thrown only where nothing has had an effect. */
export class ApiError extends Error {
  constructor(
    readonly status: number,
    readonly code: string,
    message: string,
    readonly field?: string,
  ) {
    super(message)
  }

  get body(): object {
    return { code: this.code, message: this.message, field: this.field }
  }
}
