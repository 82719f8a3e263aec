! What constructs cost in Fortran. Prints "row microseconds" for the rows that are named, or for all.
! It stops with an error on a wrong result. SCALE=n divides the work by n.
! device-lto: yes
module rows
  use omp_lib
  implicit none
  integer :: scale = 1
contains
  real(8) function launch(reps) result(took)
    integer :: reps, r, count(1)
    count = 0
    !$omp target enter data map(to: count)
    took = omp_get_wtime()
    do r = 1, reps
      !$omp target
      count(1) = count(1) + 1
      !$omp end target
    end do
    took = omp_get_wtime() - took
    !$omp target exit data map(from: count)
    if (count(1) /= reps) error stop 'launch'
  end function

  real(8) function scalar(reps) result(took)
    integer :: reps, r, x
    x = 0
    took = omp_get_wtime()
    do r = 1, reps
      !$omp target map(tofrom: x)
      x = x + 1
      !$omp end target
    end do
    took = omp_get_wtime() - took
    if (x /= reps) error stop 'scalar'
  end function

  ! Eight allocatables of 1 KiB, as in overhead.c.
  real(8) function small_maps(reps) result(took)
    integer, parameter :: n = 128
    integer :: reps, r, i
    real(8), allocatable, dimension(:) :: a, b, c, d, e, f, x, y
    allocate (a(n), b(n), c(n), d(n), e(n), f(n), x(n), y(n))
    a = 1; b = 2; c = 3; d = 4; e = 5; f = 6; x = 0; y = 0
    took = omp_get_wtime()
    do r = 1, reps
      !$omp target teams distribute parallel do map(to: a, b, c, d, e, f) map(tofrom: x, y)
      do i = 1, n
        x(i) = x(i) + a(i) + b(i) + c(i)
        y(i) = y(i) + d(i) + e(i) + f(i)
      end do
    end do
    took = omp_get_wtime() - took
    if (any(x /= 6d0 * reps) .or. any(y /= 15d0 * reps)) error stop 'small_maps'
  end function

  ! The usual shape of Fortran codes: allocatables that are on the device, and that no clause names.
  real(8) function triad(reps, n) result(took)
    integer :: reps, r, i, n
    real(8), allocatable, dimension(:) :: a, b, c
    allocate (a(n), b(n), c(n))
    a = 0; b = 1; c = 2
    !$omp target data map(from: a) map(to: b, c)
    took = omp_get_wtime()
    do r = 1, reps
      !$omp target teams distribute parallel do simd
      do i = 1, n
        a(i) = b(i) + 3 * c(i)
      end do
    end do
    took = omp_get_wtime() - took
    !$omp end target data
    if (any(a /= 7)) error stop 'triad'
  end function

  ! Twelve such arrays, which the region has directly, as assumed-shape dummies or as explicit-shape
  ! ones. Only the last have no descriptors.
  real(8) function twelve(reps, row) result(took)
    integer, parameter :: n = 256
    integer :: reps, r, i
    character(*) :: row
    real(8), allocatable, dimension(:) :: a, b, c, d, e, f, g, h, p, q, u, v
    allocate (a(n), b(n), c(n), d(n), e(n), f(n), g(n), h(n), p(n), q(n), u(n), v(n), source=1d0)
    !$omp target data map(tofrom: a) map(to: b, c, d, e, f, g, h, p, q, u, v)
    took = omp_get_wtime()
    select case (row)
    case ('dummies12')
      do r = 1, reps
        call add(a, b, c, d, e, f, g, h, p, q, u, v)
      end do
    case ('explicit12')
      do r = 1, reps
        call add_explicit(n, a, b, c, d, e, f, g, h, p, q, u, v)
      end do
    case default
      do r = 1, reps
        !$omp target teams distribute parallel do simd
        do i = 1, n
          a(i) = a(i) + b(i) + c(i) + d(i) + e(i) + f(i) + g(i) + h(i) + p(i) + q(i) + u(i) + v(i)
        end do
      end do
    end select
    took = omp_get_wtime() - took
    !$omp end target data
    if (any(a /= 1 + 11 * reps)) error stop 'twelve'
  end function

  subroutine add(a, b, c, d, e, f, g, h, p, q, u, v)
    real(8), dimension(:) :: a, b, c, d, e, f, g, h, p, q, u, v
    integer :: i
    !$omp target teams distribute parallel do simd
    do i = 1, size(a)
      a(i) = a(i) + b(i) + c(i) + d(i) + e(i) + f(i) + g(i) + h(i) + p(i) + q(i) + u(i) + v(i)
    end do
  end subroutine

  subroutine add_explicit(n, a, b, c, d, e, f, g, h, p, q, u, v)
    integer :: n, i
    real(8), dimension(n) :: a, b, c, d, e, f, g, h, p, q, u, v
    !$omp target teams distribute parallel do simd
    do i = 1, n
      a(i) = a(i) + b(i) + c(i) + d(i) + e(i) + f(i) + g(i) + h(i) + p(i) + q(i) + u(i) + v(i)
    end do
  end subroutine

  real(8) function reduction(reps) result(took)
    integer :: reps, r, i, n
    real(8) :: total
    real(8), allocatable :: a(:), b(:)
    n = 1024 * 1024 / scale
    allocate (a(n), b(n))
    a = 2; b = 3
    !$omp target data map(to: a, b)
    took = omp_get_wtime()
    do r = 1, reps
      total = 0
      !$omp target teams distribute parallel do simd reduction(+: total)
      do i = 1, n
        total = total + a(i) * b(i)
      end do
      if (total /= 6d0 * n) error stop 'reduction'
    end do
    took = omp_get_wtime() - took
    !$omp end target data
  end function

  ! The seconds that a row takes for this many operations.
  real(8) function seconds(row, reps)
    character(*) :: row
    integer :: reps
    select case (row)
    case ('launch'); seconds = launch(reps)
    case ('scalar'); seconds = scalar(reps)
    case ('small_maps'); seconds = small_maps(reps)
    case ('resident3'); seconds = triad(reps, 4096 / min(scale, 16))
    case ('resident12', 'dummies12', 'explicit12'); seconds = twelve(reps, row)
    case ('reduction'); seconds = reduction(reps)
    case default; seconds = triad(reps, max(32 * 1024 * 1024 / scale / scale, 1))
    end select
  end function

  ! Prints the median of several batches, after one that warms up.
  subroutine report(row, most)
    character(*) :: row
    integer :: most, reps, batch, batches, i
    real(8) :: each(0:7)
    character(32) :: argument
    logical :: is_wanted
    is_wanted = command_argument_count() == 0
    do i = 1, command_argument_count()
      call get_command_argument(i, argument)
      is_wanted = is_wanted .or. argument == 'fortran_'//row
    end do
    if (.not. is_wanted) return
    reps = max(most / scale, 1)
    batches = merge(1, 7, scale >= 100)
    do batch = 0, batches
      each(batch) = seconds(row, reps) * 1d6 / reps
    end do
    do batch = 1, batches / 2
      each(minloc(each(1:batches), 1)) = huge(each)
    end do
    print '(2a,t24,f13.3)', 'fortran_', row, minval(each(1:batches))
    flush (6)
  end subroutine
end module

program fortran_overhead
  use rows
  implicit none
  character(16) :: text
  integer :: status
  logical :: on_host
  call get_environment_variable('SCALE', text, status=status)
  if (status == 0) read (text, *) scale
  if (scale < 1) error stop 'SCALE must be a positive integer'
  on_host = .true.
  !$omp target map(from: on_host)
  on_host = omp_is_initial_device()
  !$omp end target
  if (on_host) error stop 'no offload device is available'
  call report('launch', 2000)
  call report('scalar', 2000)
  call report('small_maps', 500)
  call report('resident3', 500)
  call report('resident12', 500)
  call report('dummies12', 500)
  call report('explicit12', 500)
  call report('reduction', 100)
  call report('triad', 20)
end program
